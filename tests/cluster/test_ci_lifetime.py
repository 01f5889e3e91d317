"""How long a detached container lasts on each kind of runner. The runners' process trees are replayed."""

import pytest

from tests.rig.cluster import STUBBORN
from tests.rig.runner import BUILDKITE, GITHUB, Runner, assignments, gitlab_stage, kill_orphans
from tests.variants import thorough
from tests.waiting import until

LOCAL = "export AICRUN_SCHEDULER=local AICRUN_GRACE=0"
DETACH = "aicrun exec -- docker run -d --name server rig/busybox sleep 300"
# A watchdog that is going to let go has done so by the time that another exec has come and gone.
STILL_THERE = "aicrun exec --gpus 0 -- docker run --rm rig/busybox sleep 2; docker exec server echo still there"


def assert_only_the_runner_is_left(cluster, runner):
    until(lambda: not cluster.containers(), explain=cluster.leftovers)
    assert runner.process.poll() is None
    until(lambda: not cluster.processes("^(?!sh -c exec 3|sleep 300$)"), explain=cluster.leftovers)


def test_on_buildkite_it_outlasts_its_hook_and_ends_with_the_job_though_the_agent_stays(cluster):
    cluster.write("bootstrap", f"bash -c '{DETACH}; true'\nbash -c '{STILL_THERE}'\ntrue")
    agent = cluster.spawn(f"{LOCAL}; {assignments(BUILDKITE)} bash bootstrap; exec sleep 300")
    agent.await_output("still there")
    assert_only_the_runner_is_left(cluster, agent)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "last", [f"{DETACH} >started; true", thorough(f"exec {DETACH} >started")], ids=["child", "orphan"]
)
def test_on_buildkite_the_same_holds_for_a_helper_that_a_hook_left_in_the_background(cluster, last):
    cluster.write("helper", f"until [ -e go ]; do sleep 0.05; done; {last}")
    hook = "bash -c 'bash helper 2>&1 &'; touch go; until [ -s started ]; do sleep 0.05; done"
    cluster.write("bootstrap", f"{hook}\nbash -c '{STILL_THERE}'\ntrue")
    agent = cluster.spawn(f"{LOCAL}; {assignments(BUILDKITE)} bash bootstrap; exec sleep 300")
    agent.await_output("still there")
    assert_only_the_runner_is_left(cluster, agent)


@pytest.mark.thorough
def test_on_gitlab_the_script_may_replace_its_env_file(cluster):
    body = f"echo A=1 >env; {DETACH}; sed -i s/1/2/ env; {STILL_THERE}"
    script = gitlab_stage(cluster, "script", body, GITLAB_ENV=f"{cluster.cwd}/env")
    runner = cluster.spawn(f"{LOCAL}; {script}; rm env; echo over; exec sleep 300")
    runner.await_output("over\n")
    assert "still there" in runner.stdout
    assert_only_the_runner_is_left(cluster, runner)


@pytest.mark.thorough
def test_on_gitlab_it_outlasts_the_subshell_that_started_it(cluster):
    script = gitlab_stage(cluster, "script", f"cid=$({DETACH} | tail -1); {STILL_THERE}; echo over")
    runner = cluster.spawn(f"{LOCAL}; {script}; exec sleep 300")
    runner.await_output("over")
    assert "still there" in runner.stdout
    assert_only_the_runner_is_left(cluster, runner)


@pytest.mark.parametrize(
    ("last_stage", "limit"),
    [("rm env", "5m"), thorough("true", "1s")],
    ids=["cleaned-up", "timed-out-without-clean-up"],
)
def test_on_gitlab_it_lasts_through_after_script_and_no_longer(cluster, last_stage, limit):
    variables = {"GITLAB_ENV": f"{cluster.cwd}/env", "RUNNER_AFTER_SCRIPT_TIMEOUT": limit}
    script = gitlab_stage(cluster, "script", f"touch env; {DETACH}", **variables)
    after = gitlab_stage(cluster, "after", STILL_THERE, **variables)
    runner = cluster.spawn(f"{LOCAL}; {script}; {after}; {last_stage}; echo over; exec sleep 300")
    runner.await_output("over")
    assert "still there" in runner.stdout or limit == "1s"
    assert_only_the_runner_is_left(cluster, runner)


@pytest.mark.thorough
def test_on_gitlab_a_run_ends_when_only_the_stages_shell_is_killed(cluster):
    """That is all that a cancel does where the runner starts the shell through su."""
    line = f"aicrun submit --host head --grace 1 -- docker run rig/busybox {STUBBORN} | cat"
    runner = Runner(cluster).spawn(f"{gitlab_stage(cluster, 'script', line)}; true")
    runner.await_output("started\n")
    cluster.kill("KILL", cluster.read("script.pid").strip())
    cluster.assert_nothing_left()


@pytest.mark.parametrize(
    "step",
    [
        thorough(f"{DETACH}; echo started"),
        f"setsid -f sh -c 'until [ -e go ]; do sleep 0.05; done; {DETACH}; echo started'",
        thorough(f"aicrun exec -- docker run rig/busybox {STUBBORN}"),
    ],
    ids=["detached", "detached-by-an-orphan", "attached"],
)
def test_githubs_killing_of_orphans_leaves_no_container_even_without_a_guard(cluster, step):
    cluster.write("step.sh", step)
    worker = cluster.spawn(f"{LOCAL} AICRUN_GUARD=false; {assignments(GITHUB)} bash step.sh; touch go; exec sleep 300")
    worker.await_output("started\n")
    assert cluster.containers()
    kill_orphans(cluster)
    assert_only_the_runner_is_left(cluster, worker)
