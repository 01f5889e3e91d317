"""What a job has written is not lost: kept worktrees, and output or files that cannot be delivered."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from aicrun.records.store import Store
from tests.waiting import until

CI = "GITHUB_RUN_ID=7 GITHUB_REPOSITORY=a/b"
WRITE = "sh -c 'echo w >model.ckpt'"
DAY = 86400


@pytest.fixture(autouse=True)
def project(plain_host, git, tmp_path):
    for name in ("rm", "chmod", "ln", "cp", "stat"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name, path=os.defpath))
    git("app", "echo one >file; echo '*.ckpt' >.gitignore")


def kept(stderr):
    return [Path(path) for path in re.findall(r"is kept for \w+ in (\S+)", stderr)]


def trees(folder):
    return sorted(Path("state", folder).glob("*"))


@pytest.mark.parametrize("verb", ["submit --send app", "run --repo app", "exec --repo app"])
def test_what_a_job_has_written_is_kept_by_a_rename(sh, verb):
    done = sh(f"aicrun {verb} -- sh -c 'echo w >model.ckpt; stat -c %i model.ckpt; exit 3'")
    [tree] = kept(done.stderr)
    assert done.returncode == 3 and (tree / "model.ckpt").stat().st_ino == int(done.stdout)
    assert tree.name == "app" and tree.parent.stat().st_mode & 0o077 == 0 and not trees("worktrees")


@pytest.mark.parametrize(
    ("prefix", "script", "is_kept"),
    [
        ("", "touch -r file ../time; echo other >file; touch -r ../time file; rm ../time", True),
        ("", "git commit -q --allow-empty -m work", True),
        ("", "mkdir ../build; touch ../build/out", True),
        ("", "git status; git describe --always --dirty; mkdir empty; rm file", False),
        (CI, "touch new", False),
        ("AICRUN_KEEP_WORKTREES=0", "touch new", False),
    ],
)
def test_which_trees_are_kept(sh, prefix, script, is_kept):
    done = sh(f"{prefix} aicrun exec --repo app -- sh -ec '{script}'")
    assert done.returncode == 0, done.stderr
    assert len(kept(done.stderr)) == len(trees("kept")) == is_kept and not trees("worktrees")


def test_a_tree_is_kept_after_sigkill(spawn):
    run = spawn("aicrun exec --repo app -- sh -c 'echo w >model.ckpt; echo ready; sleep 300'")
    run.stdout.readline()
    run.kill()
    assert until(lambda: trees("kept"))[0].joinpath("app/model.ckpt").read_text() == "w\n"


def test_logs_says_where_a_detached_runs_tree_is_and_a_worktree_dir_holds_its_own(sh, tmp_path):
    key = sh(f"AICRUN_WORKTREE_DIR={tmp_path}/fast aicrun submit --detach --send app -- {WRITE}").stdout.strip()
    [tree] = kept(sh(f"aicrun logs -f {key}").stderr)
    assert tree.is_relative_to(tmp_path / "fast") and (tree / "model.ckpt").exists()


def test_kept_trees_go_when_their_own_time_is_up_or_when_asked(sh, tmp_path):
    def keep(setting):
        return kept(sh(f"AICRUN_KEEP_WORKTREES={setting} aicrun exec --repo app -- {WRITE}").stderr)[0].parent

    def age(tree, days):
        for path in (tree, tree / ".aicrun"):
            os.utime(path, (path.stat().st_mtime - days * DAY,) * 2)

    young, due, renamed, later = map(keep, ("7d", "7d", "7d", "7d"))
    renamed = renamed.rename(renamed.with_name("precious"))
    age(young, 6), age(due, 8), age(renamed, 8)
    assert sh("AICRUN_KEEP_WORKTREES=1s aicrun submit -- true").returncode == 0
    sessions = [keeper for _, run in Store(tmp_path / "state").newest_first() for keeper in run.keepers()]
    until(lambda: not any(session.alive() for session in sessions))  # or the session would remove `later` too
    assert not due.exists()
    age(later, 8)
    assert f"removed the kept worktree {later}" in sh("aicrun cleanup --orphans").stdout and young.exists()
    assert sh("aicrun cleanup --orphans --older-than 5d").returncode == 0
    assert [tree.name for tree in trees("kept")] == ["precious"]


@pytest.mark.parametrize("verb", ["submit", "run", "step --in $key"])
def test_output_that_cannot_be_written_fails_the_run_and_stays_on_file(sh, verb):
    alloc = "key=$(aicrun alloc 2>/dev/null); trap 'aicrun cleanup --run $key' EXIT;" * ("step" in verb)
    done = sh(f"{alloc} aicrun {verb} -- sh -c 'echo result' >/dev/full")
    assert done.returncode == 75 and "/dev/full: No space left on device" in done.stderr, done.stderr
    if alloc:
        assert Path(re.search(r"log and err in (\S+)", done.stderr)[1], "log").read_text() == "result\n"
    else:
        again = re.search("To read it: (.*)", done.stderr)[1]
        assert sh(again).stdout == "result\n" and sh(f"{again} >/dev/full").returncode == 1


def test_the_commands_failure_outweighs_lost_output_and_a_closed_pipe_is_a_cancel(sh):
    done = sh("aicrun submit -- sh -c 'echo result; exit 3' >/dev/full")
    assert done.returncode == 3 and "No space left on device" in done.stderr
    assert sh("set -o pipefail; aicrun submit -- yes | head -1").returncode == 141


def test_files_that_cannot_be_saved_fail_the_run_and_can_be_fetched(sh):
    done = sh(f"touch taken; {CI} aicrun submit --send app --collect '*.ckpt' --collect-to taken -- {WRITE}")
    assert done.returncode == 75 and "model.ckpt" in done.stderr and not trees("kept"), done.stderr
    again = re.search("To fetch them: (.*)", done.stderr)[1]
    assert sh(again.replace("DIR", "taken")).returncode == 1
    assert sh(again).returncode == 0 and Path("DIR/model.ckpt").read_text() == "w\n"


def test_a_steps_files_that_cannot_be_saved_outlast_the_allocation(sh):
    key = sh("AICRUN_KEEP_WORKTREES=0 aicrun alloc --send app").stdout.strip()
    done = sh(f"touch taken; aicrun step --in {key} --collect '*.ckpt' --collect-to taken -- {WRITE}")
    fetched = sh("".join(re.findall("To fetch them: (.*)", done.stderr)))
    sh(f"aicrun cleanup --run {key}")
    assert (done.returncode, fetched.returncode) == (75, 0) and Path("DIR/model.ckpt").exists(), done.stderr
    assert Path(re.search(r"they are in (\S+)", done.stderr)[1], "model.ckpt").read_text() == "w\n"


@pytest.mark.parametrize(("pattern", "code"), [("out/link", 75), ("out", 0)])
def test_a_link_out_of_the_tree_fails_the_run_only_if_it_was_asked_for(sh, tmp_path, pattern, code):
    script = f"mkdir out; touch out/report; ln -s {tmp_path}/app/file out/link"
    done = sh(f"{CI} aicrun submit --send app --collect {pattern} -- sh -c '{script}'")
    assert done.returncode == code and "leads out" in done.stderr and not Path("aicrun-results/out/link").exists()
    assert len(trees("kept")) == bool(code)
    key = re.search(r"aicrun: run (\S+)", done.stderr)[1]
    assert sh(f"aicrun logs --collect-to again {key}").returncode == bool(code)


def test_collected_files_are_no_more_open_than_they_were(sh):
    script = "umask 022; mkdir -p out/closed; touch out/open out/own out/closed/in; chmod go= out/own out/closed"
    sh(f"umask 022; aicrun submit --send app --collect out -- sh -c {shlex.quote(script)}")
    modes = {name: Path("aicrun-results/out", name).stat().st_mode & 0o777 for name in ("open", "own", "closed/in")}
    assert modes == {"open": 0o644, "own": 0o600, "closed/in": 0o600}


def test_a_file_that_is_replaced_by_one_of_the_same_size_and_time_is_kept(sh, tmp_path):
    (tmp_path / "tree").mkdir()
    for name in ("best", "last"):
        (tmp_path / "tree" / name).write_text(name)
        os.utime(tmp_path / "tree" / name, (0, 0))
    assert "is kept for" in sh("aicrun submit --send tree -- /bin/cp -p best last").stderr


@pytest.mark.parametrize(
    ("script", "code", "written"),
    [
        ("head -c 300000000 /dev/zero >big; cat big big >copy &", 0, 600_000_000),
        ("exec > >(sleep 1; cat >copy); echo result", 0, 7),
        ("touch copy; (sleep 1; aicrun submit -- sh -c 'exit 3') &", 3, 0),
        ("touch copy; (sleep 300; aicrun submit -- true) &", 125, 0),
        ("touch copy; sleep 300 | cat &", 0, 0),
    ],
)
def test_run_does_not_pass_by_cutting_background_work_short(sh, tmp_path, script, code, written):
    (tmp_path / "script").write_text(script)
    done = sh(f"AICRUN_BACKGROUND_WAIT={1 if code == 125 else 60} aicrun run -- bash script")
    assert (done.returncode, (tmp_path / "copy").stat().st_size) == (code, written), done.stderr
    for name in ("big", "copy"):
        (tmp_path / name).unlink(missing_ok=True)
