"""What programs and stored files rely on. A release may add to this, and must not take from it."""

import json
import shutil
from pathlib import Path

import click
import pytest

import aicrun
from aicrun import errors, text
from aicrun.admin import status
from aicrun.ci import runner
from aicrun.cli import group
from aicrun.containers import labels
from aicrun.containers.context import Context
from aicrun.health.history import History
from aicrun.records.store import Store
from aicrun.runs import steps
from aicrun.runs.plan import Plan
from aicrun.schedulers import batch
from aicrun.settings import Settings

FIXTURES = Path(__file__).parents[1] / "fixtures"
SURFACE = json.loads((FIXTURES / "surface.json").read_text())


def flags_of(name):
    command = group.aicrun.get_command(None, name)
    return {flag for parameter in command.params if isinstance(parameter, click.Option) for flag in parameter.opts}


@pytest.mark.parametrize("command", group.COMMANDS)
def test_flags(command):
    assert flags_of(command) == set(SURFACE["flags"][command].split())


def test_no_flag_of_submit_takes_a_name_from_sbatch():
    assert {flag[2:] for flag in flags_of("submit")} & set(batch.SBATCH.spellings) == {
        "controller"
    }  # SPUR's, with its meaning


def test_commands_exit_codes_settings_labels_and_exports():
    assert list(group.COMMANDS) == list(SURFACE["flags"])
    assert [errors.INFRASTRUCTURE, errors.TIME_LIMIT, errors.REFUSED, errors.NOT_EXECUTABLE, errors.NOT_FOUND] == [
        75,
        124,
        125,
        126,
        127,
    ]
    assert set(Settings._fields) == set(SURFACE["settings"].split())
    assert {value for name, value in vars(labels).items() if name.isupper()} == set(SURFACE["labels"].split())
    assert aicrun.__all__ == ["__version__"]


def test_a_stored_state_directory_of_format_1_opens_whole(tmp_path, capsys):
    shutil.copytree(FIXTURES / "format-1", tmp_path / "state")
    settings = Settings(state_dir=str(tmp_path / "state"))
    [key] = [record.key for _, record in Store(tmp_path / "state").newest_first()]
    [run] = status.report(settings, key)
    assert (run.kind, run.state, run.node, run.gpus) == ("submit", "failed", "node1", ("/dev/dri/renderD130",))
    assert (run.verdict.code, run.verdict.command_code, run.verdict.findings[0].cause) == (3, 3, "gpu-oom")
    record = Store(tmp_path / "state").open(key)
    assert record.read("plan", Plan).options == ("--gpus", "1") and record.execs()[0].progress().job.id == run.jobs[0]
    assert [outcome.finding.cause for outcome in History(settings).latest("node1")] == ["gpu-oom"]
    assert capsys.readouterr().err == ""


def test_a_stored_state_directory_of_3bf6f8a_opens_whole(tmp_path, monkeypatch, capsys):
    """It holds a failed submit, and an allocation of a CI job with one step, whose files were encrypted."""
    state = shutil.copytree(FIXTURES / "release-3bf6f8a", tmp_path / "state")
    settings, store = Settings(state_dir=str(state)), Store(state)
    submit, alloc = (store.open(path.name) for path in sorted(store.runs.iterdir()))
    for record, expected in ((submit, ("submit", "failed", 3)), (alloc, ("alloc", "cancelled", 143))):
        [run] = status.report(settings, record.key)
        assert (run.kind, run.state, run.verdict.code) == expected
        assert (run.node, run.gpus) == ("node1", ("/dev/dri/renderD130",))
        assert record.read("plan", Plan).options == ("--gpus", "1", "-w", "node1")
        assert {one.read("context", Context).allocation.job.id for one in record.execs()} == set(run.jobs)
    [step] = steps.all_of(alloc)
    assert step.is_claimed() and step.result().verdict.code == 0 and (step.path / "log").read_text() == "hello\n"
    assert sorted(one.header.role for one in alloc.execs()) == ["job script", "step"]

    # The same work finds its history, and a later stage of that CI run its artifacts.
    stages = {outcome.stage: outcome.result for outcome in History(settings).latest("node1")}
    assert stages[runner.name_run("", submit.header.command).stage] == "failed"
    monkeypatch.setenv("GITHUB_RUN_ID", "77")
    monkeypatch.setenv("GITHUB_REPOSITORY", "team/app.js")
    names = runner.name_run("steps 1.0", ())
    assert stages[names.stage] == "passed" and (state / "artifacts" / names.artifacts).is_dir()
    assert capsys.readouterr().err == ""


def test_the_checksums_in_stored_names_stay():
    assert text.checksum("node1.example") == "5052a98f"
