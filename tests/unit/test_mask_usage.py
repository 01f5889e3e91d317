"""Which masks a script is given."""

import os
import subprocess

import pytest

from aicrun import installation, launchers
from aicrun.gpus import usage
from aicrun.gpus.masks import CUDA, HIP, OPENCL, ROCR
from aicrun.node.masking import sources


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("python train.py", {ROCR, HIP}),
        (f"# {CUDA}=1 would not do\ntrain", {ROCR, HIP}),
        (f"{HIP}=$i worker", {ROCR, HIP}),
        (f"export {HIP}=${CUDA}", {ROCR, HIP, CUDA}),
        (f'echo "{HIP}=${HIP} {CUDA}=${{{CUDA}}}"', {ROCR, HIP}),
        (f"set -eu; echo ${{{HIP}-}} ${CUDA}", {ROCR, HIP, CUDA}),
        (f"echo ${HIP}; n=$(echo ${CUDA} | wc -c)", {ROCR, HIP, CUDA}),
        (f"echo ${CUDA}; vllm serve", {ROCR, HIP, CUDA}),
        (f"echo ${HIP} ${{{CUDA}:?none}}", {ROCR, HIP, CUDA}),
        (f"docker run -e {CUDA}=0 -e {HIP} image", {ROCR, HIP, CUDA}),
        (f"{CUDA}=$i worker", {ROCR, CUDA, OPENCL}),
        (f"echo ${HIP}; {CUDA}=$i worker", {ROCR, CUDA, OPENCL}),
        (f"print(os.environ.get('{HIP}')); os.environ['{CUDA}'] = rank", {ROCR, CUDA, OPENCL}),
        (f'echo ${HIP}; env = {{"{CUDA}": rank}}', {ROCR, CUDA, OPENCL}),
        (f"echo ${HIP}; setenv {CUDA} 1", {ROCR, CUDA, OPENCL}),
        (f"n=$(echo ${{{CUDA}:-0}} | wc -c)", {ROCR, CUDA, OPENCL}),
        (f"export {ROCR}=$SLURM_LOCALID", {ROCR, OPENCL}),
        (f"{HIP}=0 check; {CUDA}=$i worker", {ROCR, CUDA, OPENCL}),
        (f"export {CUDA}=${HIP}", {ROCR, HIP, CUDA}),
        (f"{CUDA}=1 ray start", {CUDA}),
    ],
)
def test_the_default_follows_the_script(script, expected):
    assert usage.chosen("auto", usage.Usage.of(script), inherited=[OPENCL]) == expected


def test_the_setting_overrules_the_script():
    used = usage.Usage.of(f"{CUDA}=1 worker")
    assert [usage.chosen(word, used, []) for word in ("rocr,hip", "none")] == [{ROCR, HIP}, set()]


def test_scripts_are_followed_into_those_that_they_name(tmp_path):
    (tmp_path / "ci").mkdir()
    (tmp_path / "ci/start").write_text('source "$(dirname "$0")/env.sh"; python "$ROOT/tools/launch.py" --fast')
    (tmp_path / "ci/env.sh").write_text("first; . ./env.sh")
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/launch.py").write_text("second")
    (tmp_path / "other.sh").write_text("third")
    text = sources.text_of(["bash", "ci/start"])
    assert [word in text for word in ("first", "second", "third")] == [True, True, False]


@pytest.mark.parametrize("line", ["cd pkg; python launch.py", "python -m pkg.launch", "python train.py"])
def test_scripts_are_followed_through_cd_and_into_python_modules(tmp_path, line):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/launch.py").write_text("found")
    (tmp_path / "train.py").write_text("import os\nfrom pkg import launch")
    assert "found" in sources.text_of(["sh", "-c", line])


def test_no_pipe_or_program_is_read(tmp_path):
    os.mkfifo(tmp_path / "pipe.sh")
    (tmp_path / "program").write_bytes(b"\x7fELF\0" + CUDA.encode())
    assert sources.text_of(["./program", "pipe.sh"]) == "./program pipe.sh"


@pytest.mark.parametrize("folder", ["short", "with space", "long" * 40])
def test_a_launcher_runs_with_any_interpreter_path_and_any_comments(tmp_path, monkeypatch, folder):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "python").symlink_to(installation.INTERPRETER)
    monkeypatch.setattr(installation, "INTERPRETER", str(tmp_path / folder / "python"))
    (tmp_path / "script").write_bytes(
        launchers.script(["/usr/bin/printenv"], comments=["# \udcff it's", "  # coding: x"])
    )
    (tmp_path / "script").chmod(0o755)
    assert subprocess.check_output(["./script", "a.b"], env={"a.b": "1"}) == b"1\n"
