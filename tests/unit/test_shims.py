"""The shims in the state directory, while a command runs."""

import os

import pytest

from aicrun import fs
from aicrun.containers.shims import Shims

MISHAPS = {
    "purged": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "not executable": lambda path: path.chmod(0o644),
    "old enough for a purge": lambda path: os.utime(path, (0, 0)),
}


@pytest.fixture
def shims(tmp_path):
    made = Shims(tmp_path, ["sh"])
    made.look_after_shared()
    return made


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_shim_is_mended(tmp_path, shims, mishap):
    [shim] = tmp_path.glob("shims/*/sh")
    script = shim.read_bytes()
    MISHAPS[mishap](shim)
    shims.look_after_shared()
    assert shim.read_bytes() == script and shim.stat().st_mode & 0o111 and shim.stat().st_mtime > 0


def test_sound_shims_are_not_read(shims, monkeypatch):
    read = []
    monkeypatch.setattr(fs, "read", read.append)
    shims.look_after_shared()
    assert not read
