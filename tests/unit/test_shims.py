"""The shims, while a command runs."""

import os
import shutil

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
    return Shims(tmp_path, ["sh"])


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_shim_is_mended(tmp_path, shims, mishap, capfd):
    [shim] = tmp_path.glob("shims/*/sh")
    script = shim.read_bytes()
    MISHAPS[mishap](shim)
    shims.mend()
    assert shim.read_bytes() == script and shim.stat().st_mode & 0o111 and shim.stat().st_mtime > 0
    assert ("the shims were deleted" in capfd.readouterr().err) == (mishap in ("purged", "not executable"))


def test_shims_on_the_nodes_own_disk_come_back_under_the_same_entry(tmp_path, monkeypatch):
    monkeypatch.setattr("aicrun.containers.shims._LOCAL_PLACES", [tmp_path])
    shims = Shims(tmp_path / "no:name:for:PATH", ["sh"])
    [home] = tmp_path.iterdir()
    assert shims.entry.startswith("/proc/") and os.access(f"{shims.entry}/sh", os.X_OK)
    shutil.rmtree(home)
    shims.mend()
    assert os.access(f"{shims.entry}/sh", os.X_OK)


def test_sound_shims_are_not_read(shims, monkeypatch):
    read = []
    monkeypatch.setattr(fs, "read", read.append)
    shims.mend()
    assert not read
