"""--sync's decisions, and two sides that talk within one process."""

import io
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aicrun.client import addresses
from aicrun.client.sync import Mirror
from aicrun.errors import AicrunError, UsageError
from aicrun.records import files
from aicrun.worktrees import archive, git_index
from aicrun.worktrees.sync import rules
from aicrun.worktrees.sync.rules import Rules, Version
from aicrun.worktrees.sync.side import Side
from aicrun.worktrees.transfer import Note

OLD, NEW, OTHER = (Version(0o100644, digest) for digest in "abc")
FOLDER, CLOSED = Version(0o40755, ""), Version(0o40700, "")


@pytest.mark.parametrize(
    ("agreed", "ours", "theirs", "expected"),
    [
        (OLD, OLD, NEW, "take"),
        (OLD, OLD, None, "take"),
        (None, None, NEW, "take"),
        (OLD, NEW, NEW, "take"),
        (OLD, NEW, OLD, "keep"),
        (OLD, None, OLD, "keep"),
        (None, FOLDER, CLOSED, "take"),
        (OLD, NEW, OTHER, "conflict"),
        (None, NEW, OTHER, "conflict"),
        (OLD, NEW, None, "conflict"),
        (OLD, None, NEW, "conflict"),
        (None, FOLDER, NEW, "conflict"),
        (OLD, OLD._replace(mode=0o100755), NEW, "conflict"),
    ],
)
def test_who_wins(agreed, ours, theirs, expected):
    assert rules.decide(agreed, ours, theirs) == expected


@pytest.mark.parametrize(
    ("lines", "left_out", "mirrored"),
    [
        (["build/"], "build/ src/build/", "build builder/"),
        (["./build"], "build/", "src/build/"),
        (["/build/*", "!/build/*.xml"], "build/a.o build/deep/", "build/ build/a.xml"),
        (["*.ckpt", "a/**/b"], "x/y.ckpt a/1/2/b", "ckpt x/a/b"),
        ([], ".git/index.lock a/.git/refs/x.lock .nfs00000000000a1b2c00000001", "Cargo.lock .git/index .nfsrc"),
    ],
)
def test_what_is_left_out(lines, left_out, mirrored):
    found = Rules("", (*rules.patterns(lines), *rules.TRANSIENT))
    names = f"{left_out} {mirrored}".split()
    assert [name for name in names if found.leaves_out(name.rstrip("/"), name.endswith("/"))] == left_out.split()


@pytest.mark.parametrize("line", ["", "# comment", "../up", "a\\"])
def test_a_pattern_that_can_match_nothing_is_refused(line):
    with pytest.raises(UsageError, match="--no-sync"):
        rules.patterns([line])


@pytest.mark.parametrize(("limit", "staying"), [(111, ""), (110, "model"), (10, "log model")])
def test_the_largest_files_stay(limit, staying):
    assert list(rules.over_limit({"model": 100, "report": 1, "log": 10}, limit)) == staying.split()


@pytest.mark.parametrize(
    ("removed", "staying"), [([], "data shard2"), ([50], "shard2"), ([10], "data"), ([49, 20], ""), ([50, 10], "")]
)
def test_a_moved_file_never_stays_and_any_other_removal_makes_room(removed, staying):
    sizes = {"report": 1, "shard1": 10, "shard2": 10, "data": 50}
    assert sorted(rules.over_limit(sizes, 15, removed)) == staying.split()


def test_no_part_of_a_repository_stays_but_lfs_files():
    names = [".git/objects/pack/a.pack", "sub/.git/index", ".git/lfs/objects/aa/bb", "model.git/weights"]
    assert list(map(rules.may_stay, names)) == [False, False, True, True]


class Killed(BaseException):
    pass


class Pair:
    """The runner's folder and the job's, each with its state beside it."""

    def __init__(self, base, script=""):
        self.base, self.runner, self.job = base, base / "runner", base / "job"
        for top in (self.runner, self.job):
            top.mkdir()
            self.side(top).start()
        self.sh(self.runner, script)
        self.settle()

    def side(self, top):
        return Side(str(top), self.base / f"{top.name}.state", Rules(""), is_runner=top == self.runner)

    def sh(self, top, script):
        if script:
            subprocess.run(["sh", "-ec", script], cwd=top, check=True)

    def archive(self, source, follows=None):
        side, stream = self.side(source), io.BytesIO()
        writer = archive.Writer(lambda part, is_last: stream.write(part))
        token = "" if follows is None else side.pack(side.scan(), writer)
        writer.close(Note(token, follows or "", side.receipt).encode())
        return stream.getvalue()

    def changes(self, source):
        hello = self.side(source).receive(io.BytesIO(self.archive(self.other(source))))
        return self.archive(source, hello.receipt.id)

    def deliver(self, data, target):
        side = self.side(target)
        return list(side.receipt.troubles) if side.receive(io.BytesIO(data)).id else []

    def send(self, source):
        """Returns the troubles. The receipt is lost, until the next transfer repeats it."""
        return self.deliver(self.changes(source), self.other(source))

    def settle(self):
        troubles = [line for source in (self.runner, self.job) * 2 for line in self.send(source)]
        assert state(self.runner) == state(self.job)
        return troubles

    def other(self, top):
        return self.job if top == self.runner else self.runner


def state(top):
    paths = (Path(folder, name) for folder, below, names in os.walk(top) for name in below + names)
    return {
        str(path.relative_to(top)): os.readlink(path) if path.is_symlink() else path.is_dir() or content_of(path)
        for path in paths
    }


def content_of(path):
    """Git's index notes each side's own inodes."""
    content = path.read_bytes()
    return git_index.staged(content) if content.startswith(git_index.MAGIC) else content


def put(top, name, kind, content):
    path = top / name
    for one in (*reversed(Path(name).parents[:-1]), Path(name)):
        if (top / one).is_symlink() or (top / one).is_file():
            (top / one).unlink()
    shutil.rmtree(path, ignore_errors=True)
    if kind != "nothing":
        path.parent.mkdir(parents=True, exist_ok=True)
        {
            "file": lambda: path.write_bytes(content),
            "folder": path.mkdir,
            "link": lambda: path.symlink_to(top.parent / "outside"),
        }[kind]()


EDITS = st.tuples(
    st.booleans(),
    st.sampled_from(["a", "b", "a/x", "a/y", "a/x/z"]),
    st.sampled_from(["file", "file", "folder", "link", "nothing"]),
)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.lists(EDITS, max_size=4), st.booleans(), st.booleans()), max_size=5))
def test_any_history_ends_alike_loses_no_edit_and_writes_nothing_outside(rounds):
    with tempfile.TemporaryDirectory() as base:
        pair, outside = Pair(Path(base)), Path(base, "outside")
        outside.mkdir()
        unsent = {pair.runner: set(), pair.job: set()}
        for number, (edits, from_runner, is_cut) in enumerate(rounds):
            for at, (on_runner, name, kind) in enumerate(edits):
                top, content = pair.runner if on_runner else pair.job, b"%d.%d" % (number, at)
                put(top, name, kind, content)
                unsent[top] = (unsent[top] | {content}) & set(state(top).values())
            source = pair.runner if from_runner else pair.job
            target, data = pair.other(source), pair.changes(source)
            if is_cut:
                before = state(target)
                with pytest.raises(AicrunError):
                    pair.deliver(data[:-5], target)
                assert state(target) == before
            else:
                pair.deliver(data, target)
                assert unsent[source] | unsent[target] <= set(state(target).values())
                unsent[source] = set()
        pair.settle()
        assert unsent[pair.runner] | unsent[pair.job] <= set(state(pair.runner).values())
        assert not os.listdir(outside)


def test_a_merge_that_is_killed_is_finished_by_the_next(tmp_path, monkeypatch):
    pair = Pair(tmp_path, "mkdir gone; touch gone/x a b c")
    pair.sh(pair.job, "rm -r gone c; mkdir c; for name in a b c/d; do echo new >$name; done")
    data, rename, calls = pair.changes(pair.job), os.rename, []

    def rename_once(*paths):
        if calls:
            raise Killed
        calls.append(rename(*paths))

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(os, "rename", rename_once)
        pair.deliver(data, pair.runner)
    assert state(pair.runner) != state(pair.job)
    pair.side(pair.runner).recover()
    assert state(pair.runner) == state(pair.job) and pair.settle() == []


def test_a_purge_of_old_files_on_the_cluster_removes_nothing_on_the_runner(tmp_path):
    pair = Pair(tmp_path, "echo only copy >old; touch -d 2020-01-01 old; echo new >new")
    pair.sh(tmp_path, "find runner.state -mtime +30 -delete")
    assert pair.settle() == []
    pair.sh(tmp_path, "find job job.state -type f -mtime +30 -delete")
    with pytest.raises(AicrunError, match="purge"):
        pair.send(pair.job)
    assert sorted(state(pair.runner)) == ["new", "old"]


def test_a_file_that_has_just_arrived_counts_as_just_read(tmp_path):
    pair = Pair(tmp_path)
    pair.sh(pair.runner, "touch -d 2020-01-01 old")
    pair.send(pair.runner)
    pair.sh(pair.job, "find . -type f -atime +30 -delete; [ -e old ]")


def test_an_archive_that_comes_twice_or_late_changes_nothing(tmp_path):
    pair = Pair(tmp_path, "echo 1 >file")
    pair.sh(pair.job, "echo 2 >file")
    late = pair.changes(pair.job)
    pair.sh(pair.job, "echo 3 >file")
    pair.deliver(twice := pair.changes(pair.job), pair.runner)
    pair.deliver(twice, pair.runner)
    pair.deliver(late, pair.runner)
    assert pair.settle() == [] and state(pair.runner) == {"file": b"3\n"}


def test_forgetting_an_allocation_first_finishes_its_merge(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNNER_TEMP", str(tmp_path / "temp"))
    pair = Pair(tmp_path, "touch gone")
    pair.sh(pair.job, "mv gone moved")
    data = pair.changes(pair.job)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(os, "rename", Mock(side_effect=Killed))
        pair.deliver(data, pair.runner)
    os.renames(tmp_path / "runner.state", noted := addresses.sync_folder("key") / rules.TREE)
    files.write(noted / "rules", Rules(str(pair.runner)))
    Mirror("key").forget()
    assert os.listdir(pair.runner) == ["moved"] and not addresses.sync_folder("key").exists()


def test_only_differences_travel_and_an_edit_that_keeps_size_and_time_is_one(tmp_path):
    pair = Pair(
        tmp_path, "echo same >same; echo old1 >edited; mkdir a b; echo aaaa >a/v; echo bbbb >b/v; touch -r a/v b/v"
    )
    pair.sh(
        pair.job,
        "chmod u+r same; touch -r edited ../time; echo new1 >edited; touch -r ../time edited; mv a c; mv b a; mv c b",
    )
    assert sorted(pair.side(pair.job).scan().changed) == ["a/v", "b/v", "edited"]


@pytest.mark.parametrize("version", [2, 4])
def test_git_status_on_one_side_is_no_conflict_but_staging_on_both_is(tmp_path, version):
    pair = Pair(
        tmp_path, f"git init -q; mkdir d; touch a d/b d/c; git add -A; git update-index --index-version {version}"
    )
    pair.sh(pair.job, "touch -d yesterday a; git status >/dev/null")
    pair.sh(pair.runner, "git rm -q --cached d/b")
    assert pair.send(pair.job) + pair.settle() == []
    pair.sh(pair.job, "[ $(git ls-files | wc -l) = 2 ]; git add d/b")
    pair.sh(pair.runner, "git rm -q --cached a")
    assert ".git/index has changed on both sides" in pair.settle()[0]


def test_gits_index_fits_the_copies_of_its_files_but_for_those_that_were_edited(tmp_path):
    commit = "git -c user.name=a -c user.email=a@example.invalid commit -qm a"
    files = "echo 1 | tee kept edited >sub/kept; touch -d yesterday kept edited sub/kept"
    sub = f"git init -q sub; {files}; (cd sub; git add -A; {commit}); git submodule -q add ./sub; git submodule -q absorbgitdirs"
    pair = Pair(tmp_path, f"git init -q; {sub}; git add -A; echo 2 >edited")
    check = '[ "$(git diff-files --name-only)" = edited ]; git -C sub diff-files --quiet; git fsck 2>/dev/null'
    pair.sh(pair.job, f"{check}; echo 3 >new; touch -d yesterday new; git add new")
    assert pair.send(pair.job) + pair.settle() == []
    pair.sh(pair.runner, check)


def test_both_versions_of_a_file_with_the_longest_name_are_kept(tmp_path):
    pair = Pair(tmp_path)
    for top in (pair.runner, pair.job):
        (top / ("é" * 127)).write_text(top.name)
    [trouble] = pair.settle()
    assert "both sides" in trouble and sorted(map(Path.read_text, pair.job.iterdir())) == ["job", "runner"]
