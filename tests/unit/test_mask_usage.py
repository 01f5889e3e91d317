"""Which masks a command is given."""

import os
import subprocess
from pathlib import Path

import pytest

from aicrun import installation, programs
from aicrun.containers.context import Context
from aicrun.gpus import masks
from aicrun.gpus.inventory import inventory
from aicrun.gpus.masks import CUDA, HIP, OPENCL, ROCR
from aicrun.node import mask_choice
from aicrun.records import files
from tests.unit.machines import Host, names, owner

DEFAULT, BY_CUDA, BOTH = {ROCR, HIP}, {ROCR, CUDA}, {ROCR, HIP, CUDA}
OWNED = ("renderD130", "renderD131")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("host")


@pytest.fixture
def masks_of(root, tmp_path, monkeypatch):
    """The names of the masks for a command, in a job with two GPUs that no kernel confines."""
    for name in (ROCR, HIP, CUDA):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.defpath}")
    put("bin/launch", "#!/opt/venv/bin/python3.12\nfrom launcher import main")

    def of(*command, owned=OWNED, confined=False, **settings):
        host = Host(root, "shuffled", allowed=owned if confined else None)
        context = owner(host, owned, **settings).context
        return set(mask_choice.for_command(command, context, inventory(host), None, is_nested=False).values)

    return of


def put(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    Path(name).chmod(0o755)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("./train", DEFAULT),
        (f"{HIP}=$i worker", DEFAULT),
        (f"docker run -e {ROCR} image", DEFAULT),
        (f'echo "{HIP}=${HIP} {CUDA}=${{{CUDA}}}"', DEFAULT),
        ("aicrun exec -- srun ./train /tmp/python/data", DEFAULT),
        # It may choose by CUDA's mask.
        ("python3 train.py", BY_CUDA),
        ("timeout 5 launch --fast", BY_CUDA),
        (". venv/bin/activate; other-launcher", BY_CUDA),
        ("$PYTHON_UNSET; $PYTHON -m train", BY_CUDA),
        (f'echo "GPUs: ${HIP}"; pytest -n 4', BY_CUDA),
        (f"unset {HIP}; {HIP}=0 check; pytest -n 4", BY_CUDA),
        (f"{CUDA}=$i worker", BY_CUDA),
        (f"n=$(echo ${{{CUDA}:-0}} | wc -c)", BY_CUDA),
        (f"export {ROCR}=$SLURM_LOCALID", BY_CUDA),
        (f"count ${CUDA} ${OPENCL}", {*BY_CUDA, OPENCL}),
        # It needs HIP's.
        (f"python3 train.py --gpus ${HIP}", BOTH),
        (f"gpus() {{ echo ${HIP}; }}; launch", BOTH),
        (f'set -eu; echo "GPUs: ${HIP}"; launch', BOTH),
        (f"export {CUDA}=${HIP}", BOTH),
        (f"docker run -e {CUDA}=0 -e {HIP} image", BOTH),
        (f"for gpu in $(split ${HIP}); do {HIP}=$gpu {CUDA}=$gpu worker; done", BOTH),
        ("ray start --head", DEFAULT),
        ("python3 -m vllm.entrypoints.api_server", DEFAULT),
        # But that would undo what it sets.
        (f"count ${HIP}; {CUDA}=$i worker", BY_CUDA),
        (f"count ${HIP}; setenv {CUDA} 1", BY_CUDA),
        (f"{CUDA}=1 ray start", BY_CUDA),
        # Comments do not count, and nothing else is taken for one.
        (f"# {CUDA}=1 would not do\n./train", DEFAULT),
        (f"./train ${HIP}  # was {CUDA}=0", DEFAULT),
        (f"./train \"it's\" ${HIP};# wasn't python, or {CUDA}=0", DEFAULT),
        (f"cat <<E\nit's\nE\n./train # {CUDA}=0 isn't needed", DEFAULT),
        (f"[ $# = ${{#x}} ] && {CUDA}=${{x#a}} worker", BY_CUDA),
        (f"echo ' # ' \" # \" \\#; {CUDA}=1 worker", BY_CUDA),
    ],
)
def test_the_default_follows_the_script(masks_of, script, expected):
    put("script", f"#!/bin/sh\n{script}\n")
    assert masks_of("./script") == masks_of("sh", "-c", script) == expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch", BY_CUDA),
        ("import helper", BY_CUDA),
        ("for ray in rays: pass", BY_CUDA),
        ("import ray", DEFAULT),
        (f'"""Usage: {CUDA}=0 train.py, if it\'s busy"""\nfrom vllm import LLM#{CUDA}=0', DEFAULT),
        (f"print('#', os.environ['{HIP}'])", BOTH),
        (f"os.environ['{HIP}'] = rank", BY_CUDA),
        (f"print(os.environ.get('{HIP}')); os.environ['{CUDA}'] = rank", BY_CUDA),
        (f'import ray; env = {{"{CUDA}": rank}}', BY_CUDA),
    ],
)
def test_a_python_file_is_read_and_its_imports_are_not(masks_of, source, expected):
    put("train.py", source), put("helper.py", f"os.environ['{HIP}']")
    assert masks_of("python3", "train.py") == expected


@pytest.mark.parametrize(
    "command",
    [
        ["launch"],
        ["bin/launch"],
        ["env", "A=1", "launch"],
        ["bash", "ci/start"],
        ["bash", "my ci/run it"],
        ["sh", "-c", "cd ci && ./env.sh"],
        ["make", "-C", "ci", "test"],
        ["bash", "-l"],
        ["sh", "-c", "work@2/run"],
    ],
)
def test_python_is_found_behind_scripts_and_makefiles(masks_of, command):
    put("ci/start", 'source "$(dirname "$0")/env.sh"')
    put("ci/env.sh", ". $UNSET/env.sh; launch")
    put("ci/Makefile", f"test:\n\t@# {HIP}\n\t@launch")
    put("my ci/run it", "launch"), put("work@2/run", "launch")
    assert masks_of(*command) == BY_CUDA


def test_a_steps_script_is_read_and_the_step_server_is_no_python_of_the_users(masks_of):
    assert masks_of("bash", "--norc", "-eo", "pipefail", programs.in_memory("step", b"launch")) == BY_CUDA
    assert masks_of(*programs.myself("_steps", "0")) == DEFAULT


@pytest.mark.parametrize(("folder", "target"), [("tests", ""), ("suite", "suite"), ("suite", "suite/gpu/test_a.py::b")])
def test_conftest_is_one_of_pytests_scripts(masks_of, folder, target):
    put(f"{folder}/conftest.py", f"os.environ['{CUDA}'] = worker")
    assert masks_of("sh", "-c", f"pytest {target} --gpus ${HIP}") == BY_CUDA


@pytest.mark.parametrize("file", ["tools/train.py", "tools/train/__main__.py"])
def test_the_module_that_python_runs_is_a_script(masks_of, file):
    put(file, f"os.environ['{HIP}']")
    assert HIP in masks_of("python3", "-m", "tools.train")


def test_no_pipe_program_or_data_is_read(masks_of):
    os.mkfifo("pipe.sh")
    put("program", f"\x7fELF\0{CUDA}")
    Path("old.log").write_text(f"{CUDA}=0")
    assert masks_of("./program", "pipe.sh", "./old.log") == DEFAULT


def test_with_one_gpu_python_finds_every_mask(masks_of):
    assert masks_of("launch", owned=OWNED[:1]) == BOTH
    assert masks_of("sh", "-c", f"{CUDA}= launch", owned=OWNED[:1]) == BY_CUDA


def test_python_goes_without_rocrs_mask_where_the_kernel_confines_it(masks_of):
    assert masks_of("launch", confined=True) == {CUDA}
    assert masks_of("sh", "-c", f"launch ${ROCR}", confined=True) == BY_CUDA
    assert masks_of("sh", "-c", f"{CUDA}=1 worker", confined=True) == BY_CUDA


def test_the_setting_overrules_the_script(masks_of):
    assert [masks_of("launch", confined=True, masks=word) for word in ("rocr,hip", "none")] == [DEFAULT, set()]


def seen_by(root, line, is_nested=False):
    """Run a line with its masks, in a job that no kernel confines. Return the GPUs that its `hip-devices` would list."""
    host, line = Host(root, "shuffled"), line.replace("hip-devices", "env")
    machine, context = inventory(host), owner(host, OWNED).context
    parent = context._replace(masking=masks.Masking(values={})) if is_nested else None
    put("script", line)
    values = mask_choice.for_command(["bash", "script"], context, machine, parent, is_nested=is_nested).values
    listed = subprocess.check_output(["bash", "script"], env={"PATH": os.defpath, **values}, text=True)
    return names(masks.shown(dict(row.partition("=")[::2] for row in listed.splitlines()), machine))


@pytest.mark.usefixtures("masks_of")
@pytest.mark.parametrize(
    "line",
    [
        f"{ROCR}=${CUDA} env -u {CUDA} hip-devices",
        f"env -i PATH=$PATH {CUDA}=${CUDA} hip-devices",
        f"export {HIP}=${CUDA}; for v in {ROCR}; do unset $v; done; hip-devices",
        f"set -e; echo $((29500 + ${{{ROCR}%%,*}})); hip-devices",
        f"unset {ROCR}; hip-devices",
    ],
)
def test_a_script_may_move_a_mask_or_reckon_with_it(root, line):
    assert seen_by(root, line) == list(OWNED)


@pytest.mark.usefixtures("masks_of")
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("name", [HIP, CUDA])
@pytest.mark.parametrize(("value", "expected"), [("0", OWNED[:1]), ("1", OWNED[1:]), ("", ()), ("7", OWNED)])
def test_a_mask_in_front_of_exec_picks_from_the_jobs_gpus(root, monkeypatch, capsys, is_nested, name, value, expected):
    monkeypatch.setenv(name, value)
    assert seen_by(root, "hip-devices", is_nested) == list(expected)
    assert (f"{name}={value} is overridden" in capsys.readouterr().err) == (value == "7")


def test_a_stored_context_with_other_facts_opens(root):
    stored = files.encode(owner(Host(root, "shuffled"), OWNED).context)
    stored["masking"] = {"usage": {"named": [CUDA], "needed": [CUDA], "has_ray": False}, "values": {CUDA: "0"}}
    del stored["allocation"]["rest_of_job"]
    assert files.decode(Context, stored).masking.values == {CUDA: "0"}


@pytest.mark.parametrize("folder", ["short", "with space", "long" * 40])
def test_a_launcher_runs_with_any_interpreter_path_and_any_comments(tmp_path, monkeypatch, folder):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "python").symlink_to(installation.INTERPRETER)
    monkeypatch.setattr(installation, "INTERPRETER", str(tmp_path / folder / "python"))
    (tmp_path / "script").write_bytes(
        programs.launcher_script(["/usr/bin/printenv"], comments=["# \udcff it's", "  # coding: x"])
    )
    (tmp_path / "script").chmod(0o755)
    assert subprocess.check_output(["./script", "a.b"], env={"a.b": "1"}) == b"1\n"
