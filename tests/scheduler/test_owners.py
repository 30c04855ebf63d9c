"""Each field of a sequence is written only by the module that `sequence.py` names for it."""

import ast
import re
from dataclasses import fields
from pathlib import Path

import pytest

from pagemill.scheduler import sequence

SOURCE = Path(sequence.__file__)
MUTATORS = {"append", "extend", "insert", "pop", "remove", "clear", "update", "setdefault", "sort"}
STORAGE = {"tokens", "lookup", "prompt_length", "last"}  # which `Sequence`'s own methods set up and shelve


def owners():
    body = SOURCE.read_text().split("class Sequence:")[1].split("    def ")[0]
    parts = re.split(r"# Written by (\S+)\.\n", body)[1:]
    return {name: owner for owner, text in zip(parts[::2], parts[1::2]) for name in re.findall(r"(?m)^ +(\w+):", text)}


def written(code, itself=False):
    """The attributes that are assigned or changed in place. `self` is a sequence only in `itself`."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute) and node.attr in MUTATORS:
            node = node.value
        elif not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            continue
        if isinstance(node, ast.Subscript):
            node = node.value
        if isinstance(node, ast.Attribute) and (ast.unparse(node.value) == "self") == itself:
            yield node.attr


def test_each_field_has_one_writer():
    writers = {field.name: set() for field in fields(sequence.Sequence)}
    for path in SOURCE.parent.glob("*.py"):
        names = set(written(path.read_text(), itself=path == SOURCE)) - (STORAGE if path == SOURCE else set())
        for name in names & writers.keys():
            writers[name].add(path.name)
    assert writers == {name: {owner} - {"nobody"} for name, owner in owners().items()}


@pytest.mark.parametrize("code", ["s.a = 1", "s.a += 1", "x, row.s.a = y", "s.a[0] = 1", "del s.a[0]", "s.a.pop()"])
def test_every_kind_of_write_is_seen(code):
    assert list(written(code)) == ["a"]
