"""A step on a CI runner: a cancel, the conventions, the action and the example workflows."""

import re
import shlex
import shutil

import pytest
import yaml

from tests.rig.cluster import ROOT, STUBBORN, seen
from tests.rig.runner import GITHUB, Runner
from tests.variants import thorough
from tests.waiting import until

both_transports = pytest.mark.parametrize("transport", ["openssh", "paramiko"])


def long_run(cluster):
    repo, _ = cluster.repository({"file": ""})
    return f"aicrun submit --host head --gpus 1 --grace 1 --repo {repo} -- docker run rig/busybox {STUBBORN}"


def cancel_as_github_does(cluster, step):
    """INT, TERM, KILL, to the step's first process only. The pauses are shorter than GitHub's."""
    for signal in ("INT", "TERM", "KILL"):
        cluster.run(
            f"kill -{signal} {step.entry()} && timeout 1.5 tail -s 0.05 --pid {step.entry()} -f /dev/null", "root"
        )


@pytest.mark.parametrize("transport", ["openssh", thorough("paramiko")])
def test_githubs_cancel_leaves_nothing(cluster, transport):
    """tests/local/test_ci_cancel.py has the other shapes of a step."""
    step = Runner(cluster, transport).step(f"{long_run(cluster)} | tee log")
    step.await_output("started\n")
    cancel_as_github_does(cluster, step)
    cluster.assert_nothing_left()


def test_other_legs_and_attempts_are_untouched(cluster):
    runner, line = Runner(cluster), long_run(cluster)
    doomed, *others = (
        runner.step(line, **v) for v in ({}, {"RUNNER_TRACKING_ID": "leg-b"}, {"GITHUB_RUN_ATTEMPT": "2"})
    )
    for step in (doomed, *others):
        step.await_output("started\n")
    cancel_as_github_does(cluster, doomed)
    until(
        lambda: (
            sorted(cluster.jobs()) == sorted(step.job for step in others) and len(cluster.leftovers()["worktrees"]) == 2
        )
    )
    assert len({step.key for step in (doomed, *others)}) == 3


@both_transports
def test_a_cancel_before_the_far_side_has_started_starts_nothing(cluster, transport):
    cluster.write(
        "slow-python",
        f'#!/bin/sh\ntouch {cluster.cwd}/connected; until [ -e {cluster.cwd}/go ]; do sleep 0.05; done; exec python3 "$@"',
    )
    step = Runner(cluster, transport).step(
        f"AICRUN_REMOTE_PYTHON={cluster.cwd}/slow-python exec aicrun submit --host head -- sleep 300"
    )
    until(cluster.path("connected").exists)
    cluster.kill("INT", step.entry())
    cluster.write("go", "")
    step.await_output("step ended 130")
    cluster.assert_nothing_left()


@pytest.mark.parametrize(
    "variables",
    [
        "CI_PIPELINE_ID=5 CI_JOB_ID=9 CI_PROJECT_PATH=a/b",
        thorough("BUILDKITE_BUILD_NUMBER=5 BUILDKITE_JOB_ID=9 BUILDKITE_PIPELINE_SLUG=b"),
    ],
    ids=["gitlab", "buildkite"],
)
def test_a_signal_to_the_whole_group_still_gets_the_cancel_across(cluster, variables):
    step = Runner(cluster).spawn(f"export {variables}; {long_run(cluster)}; true")
    step.await_output("started\n")
    assert "-5-1-" in step.key
    cluster.sh(f"kill -TERM -- -{step.pid}", "root")
    cluster.assert_nothing_left()


def test_after_sigkill_the_job_completed_hook_ends_the_run(cluster):
    runner = Runner(cluster)
    step = runner.step(f"exec {long_run(cluster)}")
    step.await_output("started\n")
    cluster.kill("KILL", step.entry())
    cluster.write("hook.sh", (ROOT / "scripts/runners/job-completed.sh").read_text())
    assert runner.step("./hook.sh").await_output("step ended (.*)\n")[1] == "0"
    assert cluster.jobs() == []
    cluster.assert_nothing_left()


def test_outputs_annotations_summary_and_the_url_on_the_job(cluster):
    runner = Runner(cluster)
    step = runner.step(
        f"aicrun submit --host head --gpus 1 -- sh -c 'echo started; until [ -e {cluster.cwd}/go ]; do sleep 0.05; done; exit 3'"
    )
    until(lambda: runner.outputs().get("gpus"))
    assert runner.outputs() == {"run": step.key, "job": step.job, "node": "node1", "gpus": "/dev/dri/renderD130"}
    assert "https://github.example/team/app/actions/runs/77" in cluster.sh("squeue -h -o %k")
    cluster.write("go", "")
    step.await_output("step ended 3")
    assert re.search(r"(?m)^::error title=aicrun::the command exited 3%0Ajob \d+ FAILED.*%0Alog: ", step.stderr)
    assert runner.outputs().items() >= {"verdict": "failed", "exit_code": "3", "retry": "false"}.items()
    assert cluster.read("summary").startswith("### aicrun: failed (exit 3)")


@pytest.mark.thorough
def test_a_container_that_one_step_detaches_goes_when_the_ci_job_ends(cluster):
    env = " ".join(f"{key}={value}" for key, value in GITHUB.items()) + " AICRUN_SCHEDULER=local"
    steps = [
        "aicrun exec --grace 0 -- docker run -d --name server rig/busybox sleep 300; true",
        "docker exec server echo started",
    ]
    worker = cluster.spawn(
        "; ".join(f"{env} bash -ec '{step}'" for step in steps) + "; until [ -e go ]; do sleep 0.05; done"
    )
    worker.await_output("started")
    cluster.write("go", "")
    cluster.assert_nothing_left()


def action(cluster, inputs, **variables):
    """Both of the action's steps, with the defaults of action.yml."""
    if not cluster.path("action").exists():
        shutil.copytree(ROOT / "scripts", cluster.path("action/scripts"))
    main = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["main"]
    given = " ".join(f"INPUT_{name.upper()}={shlex.quote(str(value))}" for name, value in inputs.items())
    post = f"env $(sed s/^/STATE_/ saved) node action/{main}"
    body = f"export {given} GITHUB_STATE=saved; : >saved\ncode=0; node action/{main} || code=$?\n{post}; exit $code"
    return Runner(cluster).step(body, **variables)


@pytest.mark.thorough
def test_the_example_stages_run_end_to_end_and_a_second_attempt_finds_the_build(cluster):
    build = """
        #!/bin/sh -e
        printf 'FROM rig/rocm\\nCOPY smoke-test tiny-test /bin/\\n' >Dockerfile; DOCKER_BUILDKIT=0 docker build -t $1 .
    """
    tests = {
        "smoke-test": "#!/bin/sh\nhsa-agents",
        "tiny-test": "#!/bin/sh\nhsa-agents; echo $MODEL_TOKEN >/reports/tiny.xml",
    }
    repo, commit = cluster.repository({"ci/build.sh": build, **tests})
    text = (
        (ROOT / "docs/examples/stages.yml")
        .read_text()
        .replace("${{ github.sha }}", commit)
        .replace("${{ vars.HEAD_NODE }}", "head")
    )
    for gpus, (stage, job) in enumerate(yaml.safe_load(text)["jobs"].items()):
        inputs = {"repo": repo, "ref": commit, "stage": stage, **job["steps"][0]["with"]}
        step = action(
            cluster, inputs, GITHUB_RUN_ATTEMPT=1 + gpus // 2, RUNNER_TRACKING_ID=stage, MODEL_TOKEN="hunter2"
        )
        assert step.await_output("step ended (.*)\n")[1] == "0", step.stdout + step.stderr
        assert len(seen(step.stdout)) == gpus
        cluster.sh(f"docker rmi app:{commit}")
    assert cluster.read("aicrun-results/reports/tiny.xml") == "hunter2\n"
    cluster.assert_nothing_left()


def test_the_actions_post_step_cleans_up_after_a_killed_main_step(cluster):
    step = action(cluster, {"host": "head", "options": "--grace 1 --comment 'a b'", "run": "echo started; sleep 300"})
    step.await_output("started\n")
    cluster.kill(
        "KILL", *cluster.sh("ps -u other -o pid=,args= | awk '/bin.aicrun submit/ {print $1}'", "root").split()
    )
    step.await_output("step ended 1")
    assert cluster.jobs() == []


def without_aicrun(cluster, installer):
    """A runner's PATH that lacks aicrun. The installer is a stand-in, since the test cluster reaches no index."""
    shutil.copytree(ROOT / "scripts", cluster.path("action/scripts"))
    cluster.write("action/scripts/runners/install.sh", f"#!/bin/sh -e\necho once >>installs\n{installer}")
    cluster.sh("mkdir tools; ln -s $(type -P node bash sh env sed xargs printf dirname mkdir ln ssh python3) tools")
    return f"{cluster.cwd}/tools"


@pytest.mark.thorough
def test_the_action_installs_once_a_job_and_its_post_step_uses_that_copy(cluster):
    real = cluster.sh("command -v aicrun").strip()
    path = without_aicrun(cluster, f"mkdir $1 $1/bin; ln -s {real} $1/bin")
    first = action(cluster, {"host": "head", "run": "true"}, PATH=path)
    assert first.await_output("step ended (.*)\n")[1] == "0", first.stderr
    second = action(cluster, {"host": "head", "options": "--grace 1", "run": "echo started; sleep 300"}, PATH=path)
    second.await_output("started\n")
    cluster.kill("KILL", *cluster.processes("bin.aicrun submit", "other"))
    second.await_output("step ended 1")
    assert cluster.jobs() == [] and cluster.read("installs") == "once\n"


def test_the_post_step_does_not_install_what_the_main_step_could_not(cluster):
    step = action(cluster, {"run": "true"}, PATH=without_aicrun(cluster, "exit 7"))
    step.await_output("step ended 7")
    assert cluster.read("installs") == "once\n"


def test_the_cleanup_workflow_takes_only_a_number(cluster):
    [step] = yaml.safe_load((ROOT / "docs/examples/cleanup.yml").read_text())["jobs"]["cleanup"]["steps"]
    job, runner = cluster.sbatch("sleep 300"), Runner(cluster)
    assert runner.run(f"export AICRUN_HOST=head JOB='{job.id}; touch pwned'; {step['run']}").returncode == 2
    runner.sh(f"export AICRUN_HOST=head JOB={job.id}; {step['run']}")
    assert job.state == "CANCELLED" and not cluster.path("pwned").exists()


@pytest.mark.thorough
@pytest.mark.cluster(slurm_extra="Epilog=/run/rig/epilog")
def test_the_epilog_removes_what_a_job_without_a_guard_left(cluster):
    shutil.copy(ROOT / "scripts/runners/slurm-epilog.sh", cluster.path("/run/rig/epilog"))
    cluster.neighbour(container=True)
    job = cluster.sbatch(f"AICRUN_GUARD=false aicrun exec -- docker run rig/busybox {STUBBORN}; true").await_output(
        "started"
    )
    cluster.sh(f"scancel {job.id}")
    cluster.assert_nothing_left()
