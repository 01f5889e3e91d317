"""Where the options of sbatch, srun and salloc end."""

import pytest

from aicrun.errors import Refusal
from aicrun.schedulers import batch

HELP = """Usage: srun [OPTIONS] executable
  -p, --partition=name        a partition
      --bcast=<path>          wrongly shown as needing a value
  -Y, --yield=n               a later release's
  -y  --yawn                  another
      --maybe[=how]           its value is attached
      --empty=                its value is not named
                              --prose that continues the line above
      --vague=[a|b]           a plugin's, whose value may be optional
      --image=[USER@]NAME     a plugin's
      --gpu                   a plugin's, which begins as several of Slurm's do
      --auto                  a plugin's, which begins as one of Slurm's does
      --clap <VALUE>          as SPUR prints it
"""


def install(tmp_path, monkeypatch, body):
    (tmp_path / "srun").write_text(f"#!/bin/sh\necho >>{tmp_path}/calls\n{body}\n")
    (tmp_path / "srun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")


@pytest.mark.parametrize(
    "line",
    [
        "--accel-bind g",
        "--whole",
        "--async --parsable",
        "--mem-update 10",
        "--treewidth 4 --pack-group 0 --ntasks-per-tres 1 --resources a:1 --container-type x --ignore-signals INT",
        "--partition gpu --new=1",
    ],
)
def test_the_tables_answer_without_a_call(tmp_path, monkeypatch, line):
    install(tmp_path, monkeypatch, "exit 1")
    assert batch.SRUN.scan([*line.split(), "task", "-x"])[1] == ["task", "-x"]
    assert not (tmp_path / "calls").exists()


@pytest.mark.parametrize(
    "line",
    [
        "--yield 3",
        "--yie -3",
        "-yY 3",
        "--yawn",
        "--maybe",
        "--empty x",
        "--image x",
        "--gpu",
        "--clap x",
        "--yawn --bcast",
        "--par gpu",
        "--part gpu",
        "--auto",
    ],
)
def test_help_tells_what_the_tables_lack_in_one_call(tmp_path, monkeypatch, line):
    install(tmp_path, monkeypatch, f"cat <<END\n{HELP}END")
    assert batch.SRUN.scan([*line.split(), "task", "-x"])[1] == ["task", "-x"]
    assert (tmp_path / "calls").read_text() == "\n"


@pytest.mark.parametrize("word", ["--vague", "--prose", "--absent", "--y", "-z"])
def test_what_help_leaves_open_is_refused(tmp_path, monkeypatch, word):
    install(tmp_path, monkeypatch, f"cat <<END\n{HELP}END")
    with pytest.raises(Refusal, match="unknown to aicrun"):
        batch.SRUN.scan([word, "task"])


def test_without_the_program_the_tables_stand(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert batch.SRUN.scan(["--yawn", "-n1", "task"])[1] == ["task"]
    with pytest.raises(Refusal, match="unknown to aicrun"):
        batch.SRUN.scan(["--yawn", "task"])
