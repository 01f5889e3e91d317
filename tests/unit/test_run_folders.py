"""Making an exec's folder while other execs remove theirs, and on a full disk."""

import os
import resource
from pathlib import Path
from types import SimpleNamespace

import pytest

from aicrun import fs
from aicrun.errors import Refusal
from aicrun.runs import node_disk, run_folders
from aicrun.settings import Settings


def test_a_folder_that_another_exec_removes_as_soon_as_it_is_made_is_made_again(tmp_path, monkeypatch):
    mkdir = os.mkdir

    def made_and_removed(path, mode):
        monkeypatch.undo()
        mkdir(path, mode)
        os.rmdir(path)

    monkeypatch.setattr(os, "mkdir", made_and_removed)
    node_disk.release(node_disk.hold(tmp_path / "run"))
    assert (tmp_path / "run").is_dir()


def test_a_full_disk_leaves_no_folder_that_would_stay_for_ever(tmp_path):
    record, settings = SimpleNamespace(header=SimpleNamespace(token="0" * 16)), Settings(scratch_dir=str(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        with pytest.raises(Refusal, match="no place for AICRUN_SCRATCH"):
            run_folders.take(record, settings)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    folder = Path(node_disk.bases(settings)[0], f"run-{record.header.token}")
    assert run_folders.remove(folder, None) is None and not folder.exists()


def test_on_a_file_server_one_nodes_tasks_do_not_remove_what_anothers_use(tmp_path, monkeypatch):
    monkeypatch.setattr(fs, "mount_of", lambda path: fs.Mount(Path("/"), "lustre", frozenset()))
    world = SimpleNamespace(settings=Settings(scratch_dir=str(tmp_path)))

    def task_on(host, token):
        monkeypatch.setattr(run_folders, "this_host", lambda: host)
        record = SimpleNamespace(header=SimpleNamespace(token=token, role="task"))
        return record, run_folders.take(record, world.settings, f"/on/the/head/run-{'0' * 16}")

    (first, folder), (second, same) = task_on("node1", "a"), task_on("node1", "b")
    third, other = task_on("node2", "c")
    assert folder == same != other  # A lock there shows nothing to another host.
    assert run_folders.leave(third, world, to_job=False) == [] and not other.exists()
    monkeypatch.setattr(run_folders, "this_host", lambda: "node1")
    assert run_folders.leave(first, world, to_job=False) == [] and folder.exists()
    assert run_folders.leave(second, world, to_job=False) == [] and not folder.exists()
