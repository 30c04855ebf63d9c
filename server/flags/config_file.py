"""Reads settings from a config file, in vLLM's YAML format or in TOML."""

import re
import tomllib
from pathlib import Path
from typing import Any

import yaml

from pagemill.engine.checkpoint.encoding import decoded
from pagemill.server.flags.names import TAKES, advice, listed, negated, set_inside
from pagemill.server.flags.remarks import Given, Remarks
from pagemill.server.flags.vllm import is_on

TEXT = yaml.resolver.BaseResolver.DEFAULT_SCALAR_TAG


def from_file(path: Path, remarks: Remarks) -> Given:
    try:
        text = re.sub(r"\r\n?", "\n", decoded(path.read_bytes()))
        table = _yaml_table(text) if path.suffix.lower() in (".yaml", ".yml") else _toml_table(text)
    except OSError as error:
        mistake = f"The config file {path} cannot be read: {error.strerror}. Check --config."
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        mistake = f"{path} is not UTF-8 (at line {line}). Save it as UTF-8."
    except ValueError as error:
        mistake = f"{path} {error}" + (" Replace its no-break spaces." if "\xa0" in text else "")
    else:
        if not table:
            remarks.notices.append(f"The config file {path} holds no settings.")
        return _named(table, path, remarks)
    remarks.mistakes.append(mistake)
    return {}


def _named(table: dict[str, Any], path: Path, remarks: Remarks) -> Given:
    given: Given = {}
    for key, value in table.items():
        (name, inner), place = _split(key), f"{key} in {path}"
        if (switch := negated(name)) and is_on(value) is not None:
            name, value = switch, not is_on(value)
        if name not in TAKES or name == "config":
            nested = "Put the settings at the top level, above any [table]." if isinstance(value, dict) else None
            known = TAKES.keys() - {"config"}
            remarks.mistakes.append(f"{key!r} in {path} is not a setting. {advice(name, known, nested)}")
        elif inner:
            set_inside(given, name, inner, value, place)
        elif name in given:
            remarks.mistakes.append(f"{name} is set twice in {path}. Remove one.")
        else:
            given[name] = (value, place)
    return given


def _split(key: str) -> tuple[str, str]:
    name, _, inner = key.partition(".")
    return name.replace("-", "_"), inner


def _toml_table(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f'is not TOML: {error}. Write lines such as dtype = "float16", or name it *.yaml.') from None


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Rejects a duplicate key, which PyYAML would silently overwrite."""
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem="a key is set twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def _yaml_table(text: str) -> dict[str, Any]:
    form = "Write lines such as dtype: float16."
    try:
        loader = _Loader(text)
        if not (root := loader.get_single_node()) or root.tag.endswith(":null"):
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise ValueError(f"holds no keys with values. {form}")
        for key, value in root.value:
            key.tag = TEXT
            _keep_as_text(value)
        table: dict[str, Any] = loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may contain an API key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub(r"(alias|tag|handle) '.*", r"\1", str(error.problem))
        raise ValueError(f"is not YAML: {problem} (at line {line}). {form}") from None
    except yaml.YAMLError:
        raise ValueError("is not YAML: it holds a control character. Save it as plain text.") from None
    return {
        key: listed([value]) if isinstance(value, str) and TAKES.get(_split(key)[0]) == "list" else value
        for key, value in table.items()
    }


def _keep_as_text(node: yaml.Node) -> None:
    """Keeps scalars as strings, like the values of flags.

    YAML's implicit typing would turn `off` into False, `0123` into 83 and `3.10` into 3.1.
    """
    for each in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        if isinstance(each, yaml.ScalarNode) and each.tag.rpartition(":")[2] in ("bool", "int", "float", "timestamp"):
            each.tag = TEXT
