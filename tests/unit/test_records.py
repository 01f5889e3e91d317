import contextlib
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aicrun.errors import BadRecord, Refusal
from aicrun.head import collect
from aicrun.records import files, nfs
from aicrun.records.identity import Process
from aicrun.records.record import Header, Submission
from aicrun.records.store import Store
from aicrun.records.verdict import Finding, Verdict
from aicrun.worktrees import folders
from tests import leases

anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*Verdict._fields, *Submission._fields]), inner)
    ),
)

NOBODY = 65534


def run(token):
    return Header("submit", token, ("true",), os.getuid(), Process.current())


@given(st.integers(), st.text(), st.none() | st.integers())
def test_what_is_written_is_read_back(tmp_path, code, text, own):
    verdict = Verdict(code, "command", text + "\udcff", own, gpus=(text,), findings=(Finding(text, "node", text),))
    files.write(tmp_path / "v.json", verdict)
    assert files.read(tmp_path / "v.json", Verdict) == verdict


@given(
    st.binary()
    | anything.map(lambda value: json.dumps({"format": 1, **value} if isinstance(value, dict) else value).encode())
)
def test_any_file_is_a_value_or_a_bad_record(tmp_path, content):
    (tmp_path / "v.json").write_bytes(content)
    for shape in (Verdict, Submission):
        try:
            assert isinstance(files.read(tmp_path / "v.json", shape), shape)
        except BadRecord as error:
            assert "v.json" in str(error)


def test_racing_runs_get_keys_of_their_own_and_a_repeat_gets_the_same(tmp_path):
    store = Store(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        keys = list(pool.map(lambda n: store.create("key", run(f"{n % 10:016}")).key, range(20)))
    assert keys[:10] == keys[10:] and len(set(keys)) == 10 == len(os.listdir(tmp_path / "runs"))


@pytest.mark.parametrize("read", [nfs.text, lambda path: files.read(path, Verdict)], ids=["text", "record"])
def test_a_file_that_an_nfs_server_has_delegated_is_waited_for(tmp_path, read):
    path = tmp_path / "file.json"
    files.write(path, Verdict.signalled(15))
    content = read(path)
    with subprocess.Popen([sys.executable, "-c", leases.HOLDER, path, "0"], stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        assert content and read(path) == content


def test_a_pipe_in_place_of_a_file_is_not_waited_for(tmp_path):
    os.mkfifo(path := tmp_path / "file.json")
    assert nfs.text(path) == ""
    with pytest.raises(BadRecord, match="damaged"):
        files.read(path, Verdict)


def test_a_reused_pid_is_another_process_and_another_hosts_is_unknown():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        real = Process.of(child.pid)
        earlier = real._replace(started=real.started - 1)
        for impostor in (
            earlier,
            real._replace(host="elsewhere"),
            real._replace(namespace="1"),
            real._replace(boot="x"),
        ):
            impostor.signal(9)
        assert (real.alive(), earlier.alive(), real._replace(host="elsewhere").alive()) == (True, False, None)
    assert (child.returncode, real.alive()) == (0, False)


@pytest.fixture
def unprivileged():
    """A folder of a user for whom modes matter, as they do not for root. The test runs as that user."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:
        if os.getuid() == 0:
            os.chown(folder, NOBODY, NOBODY)
            os.setresuid(NOBODY, NOBODY, 0)
            undo.callback(os.setresuid, 0, 0, 0)
        yield Path(folder)


def test_a_tree_goes_with_its_read_only_folders_but_not_with_what_its_links_point_at(unprivileged):
    tmp_path = unprivileged
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/kept").touch()
    folders.make(tree := tmp_path / "tree", "mine")
    (tree / "a/b").mkdir(parents=True)
    (tree / "a/b/link").symlink_to(tmp_path / "outside")
    (tree / "link").symlink_to(tmp_path / "outside")
    (tree / "a/b").chmod(0o500)
    with pytest.raises(PermissionError):
        (tree / "a/b/link").unlink()
    assert folders.remove(tree, "mine") is None
    assert not tree.exists() and (tmp_path / "outside/kept").exists()


@pytest.mark.parametrize("name", ["theirs", "unmarked", "link"])
def test_a_tree_without_our_mark_stays(tmp_path, name):
    folders.make(tmp_path / "theirs", "another run")
    folders.make(tmp_path / "ours", "mine")
    (tmp_path / "unmarked/data").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "ours")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(Refusal):
        folders.remove(tmp_path / name, "mine")
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("name", ["../x", "/tmp/x", "a/../../x", "link/x", ""])
def test_a_collected_file_cannot_leave_its_target(tmp_path, name):
    (tmp_path / "target").mkdir()
    (tmp_path / "target/link").symlink_to(tmp_path)
    with pytest.raises(Refusal):
        collect.Copy(tmp_path / "target", collect.File(name, 0o644, 0))
