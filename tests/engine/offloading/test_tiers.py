"""The two tiers on their own: their limits, and what can go wrong with a folder."""

import errno
import os
import shutil
import stat
from types import SimpleNamespace

import numpy as np
import pytest

from pagemill.engine.offloading import disk
from pagemill.engine.offloading.disk import DiskTier
from pagemill.engine.offloading.host import HostTier, Miss

BYTES = 256


def blocks(*values):
    return [np.full(BYTES, value, np.uint8) for value in values]


def read(tier, key, count=1):
    return [int(block[0]) for block in tier.read(key, count)]


def on_disk(folder, files=4):
    return DiskTier(folder, files * (BYTES + 4), BYTES)


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.fixture(params=["host", "disk"])
def tier(request, tmp_path):
    return HostTier(4, BYTES) if request.param == "host" else on_disk(tmp_path)


def test_the_least_recently_used_entries_make_room(tier):
    for value in range(4):
        tier.write(bytes([value]), 1, blocks(value))
    assert tier.touch(b"\0") and not tier.touch(b"\7")
    tier.write(b"state", 2, blocks(8, 9))
    assert [bytes([value]) in tier for value in range(4)] == [True, False, False, True]
    assert read(tier, b"state", 2) == [8, 9] and read(tier, b"\0") == [0]
    with pytest.raises(Miss):
        read(tier, b"\1")
    tier.clear()
    assert tier.used_bytes == 0 and b"state" not in tier


def test_an_interrupted_write_leaves_nothing(tier, tmp_path):
    def interrupted():
        yield from blocks(1)
        raise Miss

    with pytest.raises(Miss):
        tier.write(b"state", 2, interrupted())
    assert tier.used_bytes == 0 and b"state" not in tier and not files_in(tmp_path)


def test_an_entry_that_is_replaced_during_a_read_is_a_miss():
    tier = HostTier(2, BYTES)
    tier.write(b"mine", 2, blocks(1, 1))
    reading = tier.read(b"mine", 2)
    next(reading)
    tier.write(b"theirs", 2, blocks(2, 2))
    tier.write(b"mine", 2, blocks(3, 3))
    with pytest.raises(Miss):
        list(reading)


@pytest.mark.parametrize("damage", ["flipped", "short", "long", "empty", "another's"])
def test_a_damaged_file_is_a_miss_and_is_removed(tmp_path, damage):
    tier = on_disk(tmp_path)
    tier.write(b"a", 1, blocks(1))
    tier.write(b"b", 1, blocks(2))
    ours, other = sorted(files_in(tmp_path))
    good = ours.read_bytes()
    damaged = {"flipped": b"\0" + good[1:], "short": good[:-1], "long": good + b"\0", "empty": b""}
    ours.write_bytes(damaged.get(damage, other.read_bytes()))
    with pytest.raises(Miss):
        read(on_disk(tmp_path), b"a")
    assert files_in(tmp_path) == [other]


def test_files_are_private_and_other_files_are_left_alone(tmp_path):
    tier = on_disk(tmp_path / "new")
    tier.write(b"a", 1, blocks(1))
    (file,) = files_in(tmp_path)
    assert (stat.S_IMODE(file.stat().st_mode), stat.S_IMODE(file.parent.stat().st_mode)) == (0o600, 0o700)
    (notes := file.with_name("notes.kv")).write_text("mine")
    tier.clear()
    assert files_in(tmp_path) == [notes]

    (tmp_path / f"pagemill-{os.geteuid()}").symlink_to(file.parent)
    with pytest.raises(PermissionError, match="is a link"):
        on_disk(tmp_path)


def test_two_servers_share_one_limit_and_one_order(tmp_path):
    first, second = on_disk(tmp_path), on_disk(tmp_path)
    first.write(b"hot", 1, blocks(7))
    for value in range(10):
        (first, second)[value % 2].write(bytes([value]), 1, blocks(value))
        assert first.touch(b"hot") and len(files_in(tmp_path)) <= 4
    assert read(second, b"hot") == [7] and read(on_disk(tmp_path), b"\x08") == [8]


def test_a_full_disk_or_a_deleted_folder_only_costs_entries(tmp_path, monkeypatch, caplog):
    def no_space(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    tier = on_disk(tmp_path / "cache")
    with monkeypatch.context() as patch:
        patch.setattr(disk.os, "replace", no_space)
        patch.setattr(disk.shutil, "disk_usage", lambda folder: SimpleNamespace(free=disk.LEFT_FREE_BYTES))
        with pytest.raises(Miss):
            tier.write(b"a", 1, blocks(1))
        assert not tier.has_room_for(1) and not files_in(tmp_path)
    assert len(caplog.records) == 1 and "No space left" in caplog.text

    shutil.rmtree(tmp_path / "cache")
    assert tier.has_room_for(1)
    tier.write(b"a", 1, blocks(1))
    assert read(tier, b"a") == [1]
