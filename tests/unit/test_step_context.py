"""What travels with a CI step, and what comes back."""

import json
import os

import pytest

from aicrun.ci import context, shells, tools
from aicrun.client.forwarding import StepFiles
from aicrun.errors import Unreachable, UsageError
from aicrun.records.identity import Process
from aicrun.records.verdict import Verdict


@pytest.fixture
def deliver(monkeypatch, tmp_path):
    for name, value in {"GITHUB_ACTIONS": "true", "GITHUB_RUN_ID": "1", "GITHUB_ENV": "env"}.items():
        monkeypatch.setenv(name, value)

    def delivered(**written):
        context.Handback(written).deliver()
        return (tmp_path / "env").read_text()

    return delivered


@pytest.mark.parametrize("name", ["PATH", "LD_PRELOAD", "PYTHONPATH", "AICRUN_HOST", "GIT_SSH_COMMAND", "https_proxy"])
def test_a_variable_that_would_steer_the_runner_waits_under_another_name(deliver, name):
    assert deliver(GITHUB_ENV=f"{name}=x\n").endswith(f"AICRUN_HELD_{name}=x\n")
    assert f"\n{name}=" not in "\n" + deliver()


@pytest.mark.parametrize(("later", "wins"), [("the job's", "held"), ("the step's", "the step's")])
def test_a_held_variable_wins_over_the_jobs_but_not_over_a_later_steps(deliver, monkeypatch, later, wins):
    monkeypatch.setattr(context, "environment_of", lambda pid: {"HOME": "/"})
    monkeypatch.setenv("PYTHONPATH", "the job's")
    for line in deliver(GITHUB_ENV="PYTHONPATH=held").splitlines():
        monkeypatch.setenv(*line.split("="))
    monkeypatch.setenv("PYTHONPATH", later)
    assert context.variables()["PYTHONPATH"] == wins


def test_other_variables_keep_their_names_and_values(deliver):
    lines = "PYTHON_VERSION=3.12\nGIT_SHA=a<<b\nEMPTY=\n"
    text = deliver(GITHUB_ENV=f"{lines}\nTEXT<<a=b\nPATH=inner\n\na=b")
    end = text.split("\n")[-2]
    assert text == f"{lines}TEXT<<{end}\nPATH=inner\n\n{end}\n"


@pytest.mark.parametrize("garbled", ["words", "=x", "A<<END\nx\n", "A<<\n\n"])
def test_a_garbled_file_is_an_error(deliver, garbled):
    with pytest.raises(UsageError, match="GITHUB_ENV"):
        deliver(GITHUB_ENV=garbled)


def test_later_folders_go_first(deliver, monkeypatch):
    monkeypatch.setenv("AICRUN_ADDED_PATH", "/a:/b")
    monkeypatch.setenv("PATH", "/of-an-action:/usr/bin")
    assert deliver(GITHUB_PATH="/b\n/c\n") == "AICRUN_ADDED_PATH=/c:/b:/of-an-action:/a\n"


def test_no_folder_is_made_outside_the_workspace(tmp_path):
    (tmp_path / "workspace").mkdir()
    (tmp_path / "workspace/link").symlink_to(tmp_path)
    context.mirror(["../a", str(tmp_path / "b"), "link/c", "d", "d/e"], "workspace")
    assert [path.name for path in tmp_path.iterdir()] == ["workspace"] and (tmp_path / "workspace/d/e").is_dir()


def test_a_step_outside_the_workspace_is_not_run_somewhere_else(monkeypatch, tmp_path):
    (tmp_path / "workspace/tests").mkdir(parents=True)
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path / "workspace"))
    with pytest.raises(UsageError, match="outside the workspace"):
        context.describe()
    monkeypatch.chdir(tmp_path / "workspace/tests")
    assert context.describe().directory == "tests"


@pytest.mark.parametrize("file", ["GITHUB_ENV", "GITHUB_OUTPUT"])
def test_what_the_runner_cannot_take_back_is_an_error(deliver, monkeypatch, file):
    monkeypatch.setenv(file, "/dev/full")
    with pytest.raises(Unreachable, match=f"{file}.*No space left"):
        deliver(**{file: "NAME=value\n"})


@pytest.fixture
def travelling(monkeypatch):
    """Returns the variables that travel, given those of the step, the runner and the machine's first process."""

    def found(step, runner=None, first=None):
        monkeypatch.setattr(os, "environ", step)
        monkeypatch.setattr(context, "environment_of", lambda pid: (first if pid == 1 else runner) or {})
        monkeypatch.setattr(context.runner, "process", Process.current)
        return context.variables()

    return found


def test_the_ci_systems_secrets_stay_and_the_workflows_travel(travelling):
    own = {"CI_PIPELINE_ID": "5", "CI_DB_URL": "postgres://u:pw@db/x", "CI_DB_PASSWORD": "pw", "GITLAB_TOKEN": "x"}
    secret = dict.fromkeys(["CI_JOB_TOKEN", "CI_REGISTRY_PASSWORD", "CI_JOB_JWT_V2", "BUILDKITE_AGENT_TOKEN"], "x")
    found = travelling(own | secret | {"CI_REPOSITORY_URL": "https://user:token@git.example/a"}, {"HOME": "/"})
    assert found == own | {"CI_REPOSITORY_URL": "https://git.example/a"}


def test_the_workflows_variables_travel_though_the_runner_cannot_be_read(travelling, capfd):
    own = {"GITHUB_RUN_ID": "1", "SUITE": "all", "PYTHONPATH": "src"}
    assert travelling(own | {"LD_LIBRARY_PATH": "/lib", "TMPDIR": "/t", "ACTIONS_RUNTIME_TOKEN": "x"}) == own
    assert "stay: LD_LIBRARY_PATH." in capfd.readouterr().err


def test_in_a_container_job_only_the_images_own_paths_stay(travelling):
    first = {"SUITE": "all", "LD_LIBRARY_PATH": "/image", "LANG": "C"}  # SUITE is from `container.env`
    step = first | {"GITHUB_RUN_ID": "1", "HIP_VISIBLE_DEVICES": "0"}
    assert travelling(step, first=first).keys() == {"GITHUB_RUN_ID", "SUITE", "HIP_VISIBLE_DEVICES"}


@pytest.mark.parametrize(
    ("name", "value", "there"),
    [
        ("LD_LIBRARY_PATH", "/cache/Python/lib:/runners", None),
        ("LD_LIBRARY_PATH", "/cache/Python/lib:/opt/rocm/lib:/runners", "/opt/rocm/lib"),
        ("LD_LIBRARY_PATH", "/cached/lib:", "/cached/lib:"),
        ("Python3_ROOT_DIR", "/cache/Python", None),
        ("pythonLocation", "/cache/Python", "/cache/Python"),  # unset, $pythonLocation/bin/python would be the node's
        ("PYTHONPATH", "/temp/aicrun-shells", None),
        ("PYTHONPATH", "/temp/aicrun-shells:src", "src"),
        ("BASH_ENV", "/temp/aicrun-shells/.bash-env", None),
        ("BASH_ENV", "ci/env.sh", "ci/env.sh"),
    ],
)
def test_the_runners_paths_stay_behind(travelling, name, value, there):
    step = {"GITHUB_RUN_ID": "1", "RUNNER_TOOL_CACHE": "/cache", name: value}
    assert travelling(step, {"LD_LIBRARY_PATH": "/runners"}).get(name) == there


@pytest.mark.parametrize(("began", "new"), [(1, ["uv"]), (4e9, []), (None, [])])
def test_what_a_job_puts_in_a_folder_of_the_runners_own_path_is_a_tool_too(monkeypatch, tmp_path, began, new):
    monkeypatch.setattr(tools.runner, "began", lambda: began)
    (tmp_path / "uv").touch(0o755)
    (tmp_path / "README").touch()
    env = {"PATH": f"{tmp_path}:/usr/bin"}
    assert [name for found in tools.installed(env, env).folders.values() for name in found] == new


@pytest.mark.parametrize(
    ("script", "stays"),
    [
        ('cd app\n  aicrun cleanup --run "$AICRUN_IN"', True),
        ('KEY="$(aicrun alloc --gpus 2)"', True),
        ('[ -n "$ALL" ] && A=1 aicrun step -- make', True),
        ("if aicrun step test.sh; then :; fi", True),
        ("make # then aicrun step", False),
        ('make; echo "now (aicrun step) and then aicrun cleanup"', False),
        ("cat <<E\nBy `aicrun alloc`\nE", False),
        ("aicrun exec --gpus 1 -- make", False),
    ],
)
def test_only_a_script_that_drives_an_allocation_stays_on_the_runner(tmp_path, script, stays):
    (tmp_path / "script").write_text(script)
    assert shells.stays_on_runner("script", was_caught=True) == stays


def test_a_login_shell_is_refused_once_an_action_has_edited_the_runners_profile(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(tools.runner, "began", lambda: 1)
    tools.check_profile(["bash", "-el", "script"])
    (tmp_path / ".bash_profile").touch()
    tools.check_profile(["bash", "--noprofile", "-eo", "pipefail", "script"])
    with pytest.raises(UsageError, match="bash_profile"):
        tools.check_profile(["bash", "-leo", "pipefail", "script"])


@pytest.mark.parametrize(
    ("frames", "code", "output"),
    [
        (["files"], 0, "a=1\n"),
        (["files", "files"], 0, "a=1\n"),  # the connection was lost with the receipt on its way
        (["files", "gone"], 0, "a=1\n"),  # it was lost after that
        (["gone"], 75, ""),
    ],
)
def test_files_that_come_back_count_once_and_lost_ones_fail_the_step(monkeypatch, tmp_path, frames, code, output):
    for name, value in {"GITHUB_ACTIONS": "true", "GITHUB_RUN_ID": "1", "GITHUB_OUTPUT": "output"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "output").touch()
    step_files, receipts = StepFiles(), []
    for frame in frames:
        written = {"GITHUB_OUTPUT": "a=1"} if frame == "files" else None
        step_files.receive(json.dumps(["step", written]), lambda *receipt: receipts.append(receipt))
    assert step_files.checked(Verdict.of_command(0)).code == code
    step_files.deliver()
    assert (tmp_path / "output").read_text() == output and receipts == [("received", b"step")] * len(frames)


def test_a_working_directory_that_was_removed_is_named_as_the_cause(monkeypatch, tmp_path):
    (tmp_path / "build").mkdir()
    monkeypatch.chdir(tmp_path / "build")
    (tmp_path / "build").rmdir()
    with pytest.raises(UsageError, match="working directory"):
        context.directory_within(str(tmp_path))
