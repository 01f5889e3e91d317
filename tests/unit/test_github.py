import re

import pytest

from aicrun.ci import github, runner
from aicrun.cli import printing
from aicrun.records.verdict import Verdict

HOSTILE = "50% ```\n::set-output name=x::y\r##[error]z [bold]\x1b[2J"


@pytest.fixture(autouse=True)
def on_github(monkeypatch):
    for name, value in {
        "ACTIONS": "true",
        "RUN_ID": "7",
        "REPOSITORY": "a/b",
        "OUTPUT": "outputs",
        "STEP_SUMMARY": "summary",
    }.items():
        monkeypatch.setenv(f"GITHUB_{name}", value)


def test_a_key_tells_attempts_legs_and_stages_apart_but_artifacts_do_not(monkeypatch):
    names = [
        runner.name_run(stage, (), leg) for stage, leg in [("a", "1"), ("a", "2"), ("b/../c", "1"), ("b/..-c", "1")]
    ]
    monkeypatch.setenv("GITHUB_RUN_ATTEMPT", "2")
    names.append(runner.name_run("a", (), "1"))
    assert names[0].key == "a_b-7-1-1-a" and len({name.key for name in names}) == 5
    assert all(re.fullmatch(r"[\w-]+", name.key) and name.artifacts == "a_b-7" for name in names)


def test_variables_that_leaked_into_a_job_do_not_make_it_a_runner(monkeypatch):
    assert github.active() and runner.step_processes()
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert not github.active() and not runner.step_processes()


def test_users_text_stays_text(capsys, tmp_path):
    github.annotate("error", HOSTILE), github.annotate("note", HOSTILE)
    said = capsys.readouterr().err
    assert re.findall(r"(?m)^\s*::.*", said) == [
        "::error title=aicrun::50%25 ```%0A::set-output name=x::y?## [error]z [bold]?[2J"
    ]
    assert "##[" not in said

    github.conclude("key", Verdict(1, "command", HOSTILE + "\nverdict=passed"))
    outside_values = re.sub(r"(?s)\w+<<(\w+)\n.*?\n\1\n", "", (tmp_path / "outputs").read_text())
    assert re.findall("verdict=.*", outside_values) == ["verdict=failed"]
    assert (tmp_path / "summary").read_text().count("\n````\n") == 2

    printing.show_table(["A"], [["[bold]x[/]\x1b"]])
    assert "[bold]x[/]?" in capsys.readouterr().out
