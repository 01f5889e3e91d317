"""The copy of aicrun that runs work from, and the libraries within it."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.rig.cluster import ROOT

pytestmark = pytest.mark.cold

# Its forks inherit the finder, which also hears of imports by importlib.
NOTING_IMPORTS = f"""
import sys
class Finder:
    def find_spec(self, name, *_):
        with open("imported", "a") as file:
            print(name, file=file)
sys.meta_path.insert(0, Finder())
sys.path.insert(0, "{ROOT}")
from aicrun.__main__ import main
main()
"""


@pytest.fixture
def install(tmp_path):
    """Make an installation of its own, and return its command."""

    def make(name):
        folder = tmp_path / name / "site-packages"
        shutil.copytree(ROOT / "aicrun", folder / "aicrun")
        for library in ("click", "h11", "psutil", "tomli"):
            shutil.copytree(Path(sysconfig.get_path("purelib"), library), folder / library)
        for extension in folder.glob("tomli/*.so"):
            extension.unlink()
        start = f"import sys; sys.path.append('{folder}'); from aicrun.__main__ import main; main()"
        return f'{sys.executable} -IS -c "{start}"'

    return make


def test_the_copy_is_named_by_its_content(sh, install, tmp_path):
    def copies_after(aicrun):
        assert sh(f"{aicrun} exec -- true").returncode == 0
        return len(list(tmp_path.glob("state/code/code-*")))

    first, second = install("first"), install("second")
    assert [copies_after(first), copies_after(second)] == [1, 1]
    with open(tmp_path / "second/site-packages/aicrun/text.py", "a") as file:
        file.write("# changed\n")
    assert [copies_after(second), copies_after(first)] == [2, 2]
    (tmp_path / "first/site-packages/h11").rename(tmp_path / "h11")
    assert copies_after(first) == 3


def test_psutil_works_from_the_copy_once_the_installation_has_gone(sh, install):
    done = sh(f"{install('venv')} submit --stall-timeout 1 -- sh -c '/bin/rm -r venv; exec sleep 300'")
    assert done.returncode == 124 and re.search(r"\d+ asleep.*: sleep 300\n", done.stderr), done.stderr


@pytest.mark.parametrize("loads", [True, False])
def test_without_psutil_reports_say_unknown_and_verdicts_stay(sh, install, tmp_path, loads):
    aicrun = install("venv")
    if not loads:
        for extension in tmp_path.glob("venv/site-packages/psutil/*.so"):
            with open(extension, "r+b") as file:
                file.seek(18)  # the ELF header's machine
                file.write(b"\x02\x00")
    stalled = sh(f"{aicrun} submit --stall-timeout 1 -- sleep 300")
    line = r"\d+ asleep.*: sleep 300\n" if loads else r"\d+ unknown.*: unknown\n"
    assert stalled.returncode == 124 and re.search(line, stalled.stderr), stalled.stderr
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        failed = sh(f"{aicrun} submit -- sh -c 'echo bind to port {port}: Address already in use; exit 3'")
    holder = r"pid \d+ \(\S+\)" if loads else "an unknown process"
    assert failed.returncode == 3 and re.search(f"port {port} is taken by {holder} of ", failed.stderr), failed.stderr


def test_a_plain_exec_imports_no_library(sh, tmp_path):
    (tmp_path / "noting.py").write_text(NOTING_IMPORTS)
    assert sh(f"aicrun exec -- true && {sys.executable} noting.py exec -- true").returncode == 0
    imported = {name.partition(".")[0] for name in (tmp_path / "imported").read_text().split()}
    libraries = {name.partition(".")[0] for name in os.listdir(sysconfig.get_path("purelib"))} - {"aicrun", ""}
    assert "aicrun" in imported and {"click", "psutil"} <= libraries and imported & libraries == set()


def test_the_copy_is_verified_once_and_again_after_it_changes(sh, tmp_path):
    def start():
        """Return when the copy was last verified."""
        assert sh("aicrun exec -- true").returncode == 0
        [link] = tmp_path.glob("state/code/.installation-*")
        return link.lstat().st_mtime_ns

    assert start() < start() == start()
    [copy] = tmp_path.glob("state/code/code-*")
    with open(copy, "r+b") as file:
        file.seek(1 << 16)
        file.write(bytes(1 << 20))
    start()
    assert zipfile.ZipFile(copy).testzip() is None


@pytest.mark.parametrize("mishap", ["/bin/rm", "/usr/bin/truncate -s0"])
def test_a_process_starts_while_neither_the_copy_nor_the_installation_is_there(sh, install, mishap):
    script = f'/bin/rm -r venv; aicrun --version >/dev/null; {mishap} state/code/code-*; aicrun exec -- sh -c "exit 3" <&- >&-'
    done = sh(f"{install('venv')} exec -- sh -c '{script}'")
    assert (done.returncode, done.stderr) == (3, "")


def test_a_process_goes_on_if_the_copy_is_deleted_between_two_imports(sh, install, tmp_path):
    asking = "import json; from aicrun import programs; print(json.dumps(programs.myself('exec', '--', 'true')))"
    storing = "import pathlib; from aicrun import installation; installation.ensure_copy(pathlib.Path.cwd() / 'state')"
    argv = json.loads(
        sh(install("venv").replace("from aicrun.__main__ import main; main()", f"{storing}; {asking}")).stdout
    )
    shutil.rmtree(tmp_path / "venv")
    [copy] = tmp_path.glob("state/code/code-*")
    deleting = f"event == 'import' and given[0] == 'aicrun.errors' and os.unlink('{copy}')"
    argv[4] = f"import os, sys; sys.addaudithook(lambda event, given: {deleting}); {argv[4]}"
    done = subprocess.run(argv, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and zipfile.ZipFile(copy).testzip() is None
