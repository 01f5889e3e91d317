"""Real processes, signals, terminals and git, on a plain host. These need neither root nor a cluster."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def warm_state(tmp_path_factory):
    """A state directory that holds aicrun's copy of itself, which takes a while to pack."""
    state = tmp_path_factory.mktemp("warm") / "state"
    pack = f"import pathlib; from aicrun import installation; installation.ensure_copy(pathlib.Path({str(state)!r}))"
    subprocess.run([sys.executable, "-c", pack], cwd=ROOT, check=True)
    return state


@pytest.fixture(autouse=True)
def plain_host(request, warm_state, clean_environment, monkeypatch, tmp_path):
    """With a PATH of its own, so that no scheduler or engine of this machine is ever called."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for program in (
        "sh",
        "bash",
        "cat",
        "sleep",
        "setsid",
        "git",
        "touch",
        "true",
        "mkdir",
        "mv",
        "env",
        "head",
        "yes",
        "ls",
        "sed",
        "basename",
        "uname",
    ):
        (folder / program).symlink_to(next(p for p in (Path("/usr/bin", program), Path("/bin", program)) if p.exists()))
    (folder / "aicrun").write_text(
        f"#!{sys.executable}\nimport sys; sys.path.insert(0, {str(ROOT)!r})\nfrom aicrun.__main__ import main; main()\n"
    )
    (folder / "aicrun").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setenv("AICRUN_SCHEDULER", "local")
    monkeypatch.setenv("AICRUN_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("AICRUN_LOCK_DIR", str(tmp_path / "locks"))
    if not request.node.get_closest_marker("cold"):
        shutil.copytree(warm_state, tmp_path / "state", symlinks=True)


@pytest.fixture
def sh():
    def run(script, **options):
        options = {"stdin": subprocess.DEVNULL} | options if "input" not in options else options
        return subprocess.run(
            ["bash", "-c", script], capture_output=True, text=True, errors="replace", timeout=120, **options
        )

    return run


@pytest.fixture
def spawn():
    started = []

    def start(script):
        pipe = subprocess.PIPE
        started.append(
            subprocess.Popen(
                ["bash", "-c", f"exec {script}"],
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                text=True,
                start_new_session=True,
            )
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def alive():
    def check(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        return False

    return check


@pytest.fixture
def git(tmp_path, monkeypatch):
    """Commits these files in a repository, which it makes if need be, and returns the commit."""
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.invalid")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)

    def commit(name, script):
        (tmp_path / name).mkdir(exist_ok=True)
        steps = f"git init -qb main 2>/dev/null; {script}; git add -A; git commit -qm change; git rev-parse HEAD"
        return subprocess.check_output(["sh", "-ec", steps], cwd=tmp_path / name, text=True).split()[-1]

    return commit
