"""The decisions of --in-image: entry points, exported variables, the daemon's paths, and hints after a failure."""

import shlex
from pathlib import Path

import click
import pytest

from aicrun import fs
from aicrun.cli import work
from aicrun.containers.images import entry_point, exports
from aicrun.containers.images.store import Store
from aicrun.containers.mounts import DaemonView
from aicrun.errors import UsageError
from aicrun.node import image_hints


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("", "pytest 'a b'"),
        ("/entry.sh", "/entry.sh pytest 'a b'"),
        ("tini -g -- /entry.sh", "tini -g -- /entry.sh pytest 'a b'"),
        ("conda run -n env", "conda run -n env pytest 'a b'"),
        ("/bin/bash /entry.sh -c", "/bin/bash /entry.sh -c pytest 'a b'"),
        ("""bash -c '. /env && exec "$@"' --""", """bash -c '. /env && exec "$@"' -- pytest 'a b'"""),
        ("/bin/bash -l -c", """/bin/bash -l -c "pytest 'a b'" """),
        ("tini -- bash -o pipefail -lc", """tini -- bash -o pipefail -lc "pytest 'a b'" """),
        ("/bin/sh -c /entry.sh", UsageError),
        ("/bin/bash -o pipefail -c 'vllm serve $MODEL'", UsageError),
    ],
)
def test_a_command_goes_through_an_entry_point_that_can_run_it(written, expected):
    words = shlex.split(written)
    if expected is UsageError:
        with pytest.raises(UsageError, match="would never run"):
            entry_point.check(words, "app")
    else:
        entry_point.check(words, "app")
        assert entry_point.through(words, ["pytest", "a b"]) == shlex.split(expected)


@pytest.mark.parametrize(
    ("given", "expected"),
    [(None, ()), ([""], ()), (["./run", "./x"], ("/app/run", "./x")), (["/run"], ("/run",)), (["run"], ("run",))],
)
def test_a_relative_entry_point_is_found_from_the_images_own_directory(monkeypatch, given, expected):
    monkeypatch.setattr(Store, "__init__", lambda *_: None)
    monkeypatch.setattr(Store, "configuration", lambda *_: {"Entrypoint": given, "WorkingDir": "/app"})
    assert entry_point.on_engine(None, "app") == expected


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (
            """#!/bin/sh\nOCI_ENTRYPOINT='"/bin/env" "A=b \\"c\\$x"'\nOCI_CMD=''\nexec "$@"\n""",
            ("/bin/env", 'A=b "c$x'),
        ),
        ("""#!/bin/sh\nOCI_ENTRYPOINT=''\nOCI_CMD='"sh"'\nexec "$@"\n""", ()),
        ("#!/bin/sh\n\n", ()),
        ('#!/bin/sh\n. /env\nexec "$@"\n', ("/.singularity.d/runscript",)),
        ("#!/bin/sh\nserve\n", ("/bin/sh", "-c", "/.singularity.d/runscript")),
    ],
)
def test_apptainers_runscript_stands_for_an_entry_point(script, expected):
    assert entry_point.of_runscript(script) == expected


@pytest.mark.parametrize(
    ("option", "names"),
    [
        ("ALL", ""),
        ("none", ""),
        ("ALL,RUN_GPU_TESTS=1", "RUN_GPU_TESTS"),
        ("A,B=,all", "A B"),
        ("""A="1,B",C='2,D=3',E""", "A C E"),
        ("PATH,HOME,LD_LIBRARY_PATH,PYTHONPATH,TMPDIR,SEED", "SEED"),
        ("ALL,PATH=/x,PYTHONPATH=src,HIP_VISIBLE_DEVICES=7,SLURM_JWT=x", "PYTHONPATH"),
        ("ALL,BASH_FUNC_sleep%%,A*", ""),
    ],
)
def test_what_export_names_goes_into_the_image_unless_it_is_the_hosts(option, names):
    assert exports.of_option(option) == names.split()


@pytest.mark.parametrize("content", [b"A=1\0B=x\ny=z\0LD_PRELOAD=/x\0", b"A=1\nB=\xff\n\nPATH=/x\n"])
def test_an_export_file_is_split_as_by_sbatch(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    assert exports.of_file(exports.read_file(str(tmp_path / "file"))) == ["A", "B"]


def mount(point, device, root="/", kind="ext4"):
    return fs.Mount(Path(point), kind, frozenset(), device, Path(root))


HOST = [mount("/", "8:1"), mount("/nvme", "9:0"), mount("/nvme/hidden", "0:7"), mount("/nfs", "0:50", kind="nfs")]
JOB = [
    *HOST,
    mount("/t", "9:0", "/jobs/812/_tmp"),
    mount("/v", "8:1", "/spool/812/_v"),
    mount("/shm", "0:60", kind="tmpfs"),
    mount("/covered", "9:0", "/hidden", kind="tmpfs"),
    mount("/nfs", "0:51", kind="nfs"),
]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("/nvme/a", "/nvme/a"),
        ("/t", "/nvme/jobs/812/_tmp"),
        ("/v/a/b", "/spool/812/_v/a/b"),
        ("/nfs/a", "/nfs/a"),
        ("/shm/a", None),
        ("/covered/a", None),
    ],
)
def test_a_jobs_own_mounts_are_found_from_outside(ours, theirs):
    assert DaemonView(JOB, HOST).path_of(ours) == theirs
    assert DaemonView((), ()).path_of(ours) == ours


ENTRY, USER = "--entrypoint", "ran as ci"
IN_ROOTS_HOME = {"conda": "/root/conda/bin/conda"}


@pytest.mark.parametrize(
    ("code", "log", "expected"),
    [
        (127, "[FATAL tini (7)] exec pytest failed: No such file or directory", ENTRY),
        (127, "./test.sh: line 3: pytest: command not found", ENTRY),
        (2, "/bin/sh: 1: pytest: not found\nmake: *** [test] Error 127", ENTRY),
        (127, "", ENTRY),
        (1, "E   ModuleNotFoundError: No module named 'torch'\n1 error in 0.1s", ENTRY),
        (1, "ImportError: libmpi.so.40: cannot open shared object file: No such file or directory", ENTRY),
        (127, "bash: line 1: conda: command not found", "/root/conda/bin/conda"),
        (127, "/usr/bin/env: \u2018conda\u2019: No such file or directory", "/root/conda/bin/conda"),
        (127, 'exec: "conda": executable file not found in $PATH: unknown', "/root/conda/bin/conda"),
        (126, "[FATAL tini (7)] exec conda failed: Permission denied", "/root/conda/bin/conda"),
        (127, "sh: 1: pytest: Permission denied", ENTRY),
        (126, "", ENTRY),
        (126, "[FATAL tini (7)] exec /opt/python failed: Permission denied", USER),
        (1, "PermissionError: [Errno 13] Permission denied: '/opt/venv/lib/x'", USER),
        (100, "E: Unable to acquire the dpkg frontend lock, are you root?", USER),
        (1, "FileNotFoundError: [Errno 2] No such file or directory: '/aicrun/home/.cache/model'", "starts empty"),
        (1, "chown: /opt/venv: Operation not permitted", USER),
        (1, "", None),
        (1, "WARNING 01-05 Failed to import from amdsmi with No module named 'amdsmi'\nAssertionError", None),
        (1, "set_mempolicy: Operation not permitted\nAssertionError", None),
        (1, "FAILED test_x.py::test_y - AssertionError: 404 not found\n1 failed", None),
        (1, "FileNotFoundError: [Errno 2] No such file or directory: 'data.txt'", None),
        (1, "saved to /aicrun/home/out\nAssertionError", None),
        (126, "sh: 1: ./test.sh: Permission denied", None),
        (1, "PermissionError: [Errno 13] Permission denied: '/work/tree/locked'", None),
        (128, "git@host: Permission denied (publickey).", None),
        (1, "No module named 'optional', going on\n" + "test passed\n" * 50 + "AssertionError", None),
    ],
)
def test_a_hint_needs_a_complaint_that_our_choice_can_cause(code, log, expected):
    ours = image_hints.Choices(
        "python", "ci", "/aicrun/home", ("/work/tree",), lambda: ["/entry.sh"], lambda name: IN_ROOTS_HOME.get(name, "")
    )
    said = ["\n".join(finding.lines()) for finding in image_hints.find(ours, code, [log])]
    assert len(said) == bool(expected) and all(expected in lines and " --" in lines for lines in said)
    assert image_hints.find(ours._replace(user="", home="", skipped_entry_point=tuple), code, [log]) == []


@pytest.mark.parametrize("command", ["exec", "submit", "alloc"])
@pytest.mark.parametrize("given", ["--entrypoint /bin/sh", "--entrypoint ''", "--entrypoint=bash"])
def test_an_entry_point_that_is_given_as_to_docker_is_explained(command, given):
    with pytest.raises(click.UsageError, match="to leave the image's out"):
        getattr(work, f"{command}_command").make_context(command, shlex.split(f"--in-image app {given} -- true"))
