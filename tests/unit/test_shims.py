"""The shims, while a command runs."""

import os
import shutil

import pytest

from aicrun import fs
from aicrun.containers.shims import Shims

MISHAPS = {
    "purged": lambda path: path.unlink(),
    "purged with the folder": lambda path: shutil.rmtree(path.parents[1]),
    "emptied": lambda path: path.write_bytes(b""),
    "not executable": lambda path: path.chmod(0o644),
}


@pytest.fixture
def shims(tmp_path):
    return Shims(tmp_path, ["sh"])


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_loss_shows_even_after_another_exec_has_installed_new_shims(tmp_path, shims, mishap):
    [shim] = tmp_path.glob("shims/*/sh")
    MISHAPS[mishap](shim)
    later = Shims(tmp_path, ["sh"])
    assert str(shim.parent) in shims.loss() and not later.loss()
    assert Shims(tmp_path, ["sh"]).entries[0] == later.entries[0]


@pytest.mark.parametrize("change", [lambda path: os.utime(path, (0, 0)), lambda path: path.chmod(0o700)])
def test_a_change_that_leaves_a_shim_working_is_no_loss(tmp_path, shims, change):
    [shim] = tmp_path.glob("shims/*/sh")
    change(shim)
    assert not shims.loss() and shim.stat().st_mtime > 0


def test_path_still_leads_to_the_shims_while_the_state_directory_is_away(tmp_path):
    shims = Shims(tmp_path / "state", ["sh"])
    (tmp_path / "state").rename(tmp_path / "away")
    assert [os.access(f"{entry}/sh", os.X_OK) for entry in shims.entries] == [False, True]


def test_shims_on_the_nodes_own_disk_are_not_on_path_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr("aicrun.containers.shims._LOCAL_PLACES", [tmp_path])
    shims = Shims(tmp_path / "no:name:for:PATH", ["sh"])
    [entry], [home] = shims.entries, tmp_path.iterdir()
    assert entry.startswith("/proc/") and os.access(f"{entry}/sh", os.X_OK) and not shims.loss()
    shutil.rmtree(home)
    assert shims.loss()


def test_sound_shims_are_not_read(shims, monkeypatch):
    read = []
    monkeypatch.setattr(fs, "read", read.append)
    assert not shims.loss() and not read
