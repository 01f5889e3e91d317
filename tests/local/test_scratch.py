"""AICRUN_SCRATCH on a plain host."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.waiting import until

BUSY = "aicrun exec -- sh -c 'touch $AICRUN_SCRATCH/file; echo $AICRUN_SCRATCH; exec sleep 300'"


@pytest.fixture(autouse=True)
def base(plain_host, tmp_path, monkeypatch):
    monkeypatch.setenv("AICRUN_SCRATCH_DIR", str(tmp_path / "disk"))
    return tmp_path / f"disk/aicrun-{os.getuid()}"


def test_each_exec_has_an_empty_private_folder_that_goes_with_it(sh, base, monkeypatch):
    monkeypatch.setenv("TMPDIR", "/mine")
    Path("inner").write_text("ls -A $AICRUN_SCRATCH; echo $AICRUN_SCRATCH")
    Path("outer").write_text(
        "cd $AICRUN_SCRATCH; ls -A; ls -ld .; echo $PWD; mkdir -m 500 closed; touch file; cd $OLDPWD\n"
        "aicrun exec -- sh inner; ls $AICRUN_SCRATCH; echo $TMPDIR; exit 3"
    )
    done = sh("aicrun exec -- sh outer")
    listing, outer, inner, *rest = done.stdout.splitlines()
    assert (done.returncode, done.stderr, rest) == (3, "", ["closed", "file", "/mine"])
    assert listing.startswith("drwx------") and outer != inner and Path(outer).is_relative_to(base)
    assert list(base.iterdir()) == []


@pytest.mark.parametrize("start", ["exec --scratch", "run --scratch"])
def test_with_the_flag_temporary_files_and_kernels_go_there(sh, base, start):
    names = "$TMPDIR $TRITON_CACHE_DIR $TORCHINDUCTOR_CACHE_DIR $MIOPEN_USER_DB_PATH $MIOPEN_CUSTOM_CACHE_DIR"
    top, *folders = sh(f"TMPDIR=$PWD aicrun {start} -- sh -c 'ls -d $AICRUN_SCRATCH {names}'").stdout.split()
    assert [str(Path(folder).parent) for folder in folders] == [top] * 5 and list(base.iterdir()) == []


@pytest.mark.parametrize(("given", "expected"), [("", "/tmp"), ("RAY_TMPDIR=/ray", "/ray")])
def test_rays_sockets_get_a_path_that_is_short_enough(sh, base, given, expected):
    assert sh(f"{given} aicrun exec --scratch -- sh -c 'echo $RAY_TMPDIR'").stdout == f"{expected}\n"


def test_after_a_kill_the_watchdog_removes_it(spawn):
    run = spawn(BUSY)
    folder = Path(run.stdout.readline().strip())
    assert (folder / "file").exists()
    run.kill()
    until(lambda: not folder.parent.exists())


@pytest.mark.parametrize("later", ["exec -- true", "cleanup --orphans"])
def test_when_all_is_killed_the_next_run_removes_it_and_nothing_else(sh, spawn, base, later):
    killed, live = spawn(BUSY), spawn(BUSY)
    gone, in_use = (Path(run.stdout.readline().strip()).parent for run in (killed, live))
    (theirs := base / "run-0123456789abcdef").mkdir()
    (theirs / "file").touch()
    family = [psutil.Process(killed.pid), *psutil.Process(killed.pid).children(recursive=True)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in family:
            process.send_signal(number)
    killed.wait()
    assert sh(f"AICRUN_STATE_DIR=$PWD/another aicrun {later}").returncode == 0
    assert set(base.iterdir()) == {in_use, theirs} and not gone.exists() and (in_use / "scratch/file").exists()


def test_a_place_that_will_not_do_is_named(sh):
    Path("disk").write_text("")
    done = sh("aicrun exec -- true")
    assert done.returncode == 125 and "no place for AICRUN_SCRATCH" in done.stderr and "/disk/" in done.stderr
