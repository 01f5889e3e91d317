"""alloc and step: what steps share, what each has to itself, and how an allocation ends."""

import os
import re

import pytest

from tests.rig.cluster import GATE, GPU_FLAGS, STUBBORN, seen
from tests.rig.runner import Runner
from tests.variants import thorough, thorough_except
from tests.waiting import until

SERVER = f"docker run -d --name server {GPU_FLAGS} rig/rocm sleep 300"
SITES = ["slurm", thorough("local")]
if spur := os.environ.get("AICRUN_TEST_SPUR"):
    SITES.append(pytest.param("spur", marks=pytest.mark.cluster(spur=spur)))


def alloc(cluster, flags="--gpus 2 -w node1", before=""):
    """Returns the start of a script whose steps go there."""
    return f"export AICRUN_IN={cluster.sh(f'{before} aicrun alloc --grace 1 {flags}').strip()};"


def release(cluster, within):
    cluster.sh(f"{within} aicrun cleanup --run $AICRUN_IN")
    cluster.assert_nothing_left()


@pytest.mark.parametrize("site", SITES)
def test_steps_share_gpus_worktree_containers_and_what_runs_in_the_background(cluster, site):
    repo, _ = cluster.repository({"file": "checked out\n"})
    if site != "local":
        cluster.neighbour(container=True)
    flags = "--scheduler local" if site == "local" else "-w node1"
    within = alloc(cluster, f"--gpus 2 --repo {repo} {flags}")
    chatty = "(until [ -e stop ]; do printf %300000s; touch tick; sleep 0.1; done; touch stopped) &"
    cluster.write(
        "first", f"{SERVER}; docker volume create cache; echo made >new\n{chatty}\nfalse | true\necho went on"
    )
    first = cluster.run(f"{within} aicrun step first")
    assert first.returncode == 1 and "went on" not in first.stdout and "aicrun:" not in first.stderr
    waits = "for _ in 1 2 3 4 5 6; do rm -f tick; until [ -e tick ]; do sleep 0.05; done; done; touch stop"
    later = f"cat file new; hsa-agents; docker exec server hsa-agents; docker volume inspect cache; {waits}"
    output = cluster.sh(f"{within} aicrun step -- sh -ec '{later}'")
    ours = seen(output)[:2] if site == "local" else cluster.gpus(3, 2)
    assert output.startswith("checked out\nmade\n") and seen(output) == ours * 2 and len(ours) == 2
    release(cluster, within)


@pytest.mark.parametrize(
    "end", [thorough("aicrun cleanup --run $AICRUN_IN"), "scancel --full --signal=KILL $(squeue -ho %A)"]
)
def test_steps_that_leave_containers_share_one_watchdog_and_guard(cluster, end):
    within = alloc(cluster)
    step, sleeper = f"{within} aicrun step", "rig/busybox sleep 300"
    cluster.sh(f"{step} -- docker run -d --name first {sleeper}")
    until(lambda: len(cluster.guards()) == 1 and len(cluster.processes(" _steps ")) == 1, explain=cluster.processes)
    before = cluster.processes().keys()

    script = f"docker network create net; docker volume create kept; docker create --privileged --name second {sleeper}"
    assert cluster.run(f"{step} -- sh -c '{script}; false'").returncode == 1
    late = cluster.run(f"{step} --timeout 8 -- sh -c 'docker run -d --name late {sleeper}; sleep 300'")
    assert late.returncode == 124 and late.stdout
    until(lambda: cluster.processes().keys() == before and len(cluster.guards()) == 1, explain=cluster.processes)
    # A later exec removes the containers of dead ones, also where it knows nothing of their records.
    cluster.sh("AICRUN_STATE_DIR=$PWD/apart aicrun exec --scheduler local --gpus 0 -- docker run --rm rig/busybox true")
    assert cluster.sh("docker inspect -f '{{.State.Running}}' first; docker network inspect net").startswith("true")
    left = cluster.sh("docker ps -a --filter label=aicrun.exec --format '{{.Names}}'")
    assert sorted(left.split()) == ["first", "second"]

    cluster.sh(f"{within} {end}")
    cluster.assert_nothing_left()
    cluster.sh("docker volume rm kept")
    assert "KILL" in end or not cluster.sh("find /var/tmp/aicrun-4242 -name 'gate-*'")


@pytest.mark.thorough
def test_a_container_that_has_the_engines_socket_keeps_its_steps_gate(cluster):
    within = alloc(cluster)
    mounts = " ".join(f"-v {path}:{path}:ro" for path in ("/usr", "/lib", "/lib64", "/var/run/docker.sock"))
    cluster.sh(f"{within} aicrun step -- docker run -d --name box {mounts} rig/busybox sleep 300")
    output = cluster.sh(f"{within} aicrun step -- docker exec box /usr/bin/docker run {GPU_FLAGS} rig/rocm hsa-agents")
    assert seen(output) == cluster.gpus(0, 2)
    release(cluster, within)


@pytest.mark.also_on_nfs
def test_steps_overlap_and_each_has_its_own_output_verdict_limit_and_files(cluster):
    within = alloc(cluster)
    patient = cluster.spawn(f"{within} exec aicrun step -- sh -c 'echo started; {GATE}; echo out; echo err >&2'")
    patient.await_output("started")
    failing = "sh -c 'echo x >a.xml; echo HIP out of memory; exit 3'"
    failed = cluster.run(f"{within} aicrun step --collect '*.xml' -- {failing}")
    assert failed.returncode == 3 and "ran out of GPU memory" in failed.stderr
    assert cluster.read("aicrun-results/a.xml") == "x\n"
    assert cluster.run(f"{within} aicrun step --timeout 0.5 -- sleep 300").returncode == 124
    assert cluster.run(f"{within} aicrun step -- nothing").returncode == 127
    assert cluster.run(f"{within} echo exit 4 | aicrun step -- bash").returncode == 4
    assert cluster.sh(f"{within} head -c 5000000 /dev/zero | aicrun step -- wc -c /dev/stdin") == "5000000 /dev/stdin\n"
    cluster.write("go", "")
    assert (patient.wait(), patient.stdout, patient.stderr) == (0, "started\nout\n", "err\n")
    release(cluster, within)
    [node] = cluster.json("aicrun nodes --json")["nodes"]
    assert (node["runs"], node["failures"]) == (1, 1)


@pytest.mark.parametrize("signal", ["TERM", thorough("KILL")])
def test_a_cancelled_step_takes_what_it_has_started_and_leaves_the_rest(cluster, signal):
    runner = Runner(cluster)
    within = f"export AICRUN_IN={runner.sh('aicrun alloc --host head --gpus 2 --grace 1').strip()};"
    runner.sh(f"{within} aicrun step -- {SERVER}")
    cluster.write("hang", f"sleep 301 & docker run --name stubborn rig/busybox {STUBBORN}")
    step = runner.spawn(f"{within} exec aicrun step hang")
    step.await_output("started")
    step.signal(signal)
    assert step.wait() == {"TERM": 143, "KILL": 137}[signal]
    until(lambda: "stubborn" not in cluster.containers() and not cluster.processes("sleep 301"))
    assert runner.sh(f"{within} aicrun step -- docker exec server echo there") == "there\n"
    runner.sh(f"{within} aicrun cleanup --run $AICRUN_IN")
    cluster.assert_nothing_left()
    assert not cluster.processes("aicrun", "other")


LOSSES = {
    "scancel $JOB": "somebody cancelled the job",
    "scancel --full --signal=KILL $JOB": "SIGKILL|cancelled",
    "aicrun cleanup --run $AICRUN_IN": "by `aicrun cleanup`",
    "scontrol requeue $JOB": "requeued",
}


@pytest.mark.parametrize("loss", thorough_except(LOSSES, "scancel $JOB"))
def test_a_lost_allocation_is_75_with_the_reason_also_for_a_step_that_exits_0(cluster, loss):
    within = alloc(cluster, "--gpus 1 --requeue --retries 1")
    cluster.sh(f"{within} aicrun step -- {SERVER}")
    step = cluster.spawn(f"{within} exec aicrun step -- sh -c 'trap \"exit 0\" TERM; echo started; sleep 300 & wait'")
    step.await_output("started")
    cluster.sh(f"{within} JOB={cluster.jobs()[0]}; {loss}")
    assert step.wait() == 75 and re.search(f"the allocation has ended: .*({LOSSES[loss]})", step.stderr), step.stderr
    late = cluster.run(f"{within} aicrun step -- touch ran")
    assert late.returncode == 75 and re.search(LOSSES[loss], late.stderr) and not cluster.path("ran").exists()
    cluster.assert_nothing_left()


def test_a_step_that_is_killed_by_itself_is_no_loss_of_the_allocation(cluster):
    within = alloc(cluster)
    assert cluster.run(f"{within} aicrun step -- sh -c 'kill -KILL $$'").returncode == 137
    assert cluster.run(f"{within} aicrun step -- sh -c 'kill -KILL $PPID; sleep 300'").returncode == 137
    cluster.sh(f"{within} aicrun step -- true")
    release(cluster, within)


def test_an_allocation_ends_when_idle_but_not_while_a_step_runs(cluster):
    script = "export AICRUN_IN=$(aicrun alloc --idle-timeout 4); aicrun step -- sleep 5; echo $AICRUN_IN"
    key = cluster.sh(f"set -e; {script}").strip()
    cluster.assert_nothing_left()
    late = cluster.run(f"aicrun step --in {key} -- true")
    assert late.returncode == 75 and "no step has run for 4s, its --idle-timeout" in late.stderr


@pytest.mark.parametrize("signal", ["TERM", "KILL"])
def test_alloc_returns_only_once_the_job_runs_and_its_end_before_that_cancels(cluster, signal):
    waiting = cluster.spawn("exec aicrun alloc --hold")
    assert waiting.job and waiting.stdout == ""
    waiting.signal(signal)
    assert waiting.wait() != 0 and waiting.stdout == ""
    cluster.assert_nothing_left()


def test_a_step_waits_for_an_allocation_that_was_detached(cluster):
    within = alloc(cluster, "--detach --hold")
    step = cluster.spawn(f"{within} exec aicrun step -- echo ran")
    step.await_output("waiting for the job of run")
    cluster.sh(f"scontrol release {cluster.jobs()[0]}")
    assert (step.wait(), step.stdout) == (0, "ran\n")
    release(cluster, within)


@pytest.mark.thorough
def test_a_step_does_not_wait_for_an_allocation_that_can_never_start(cluster):
    key = cluster.sh("aicrun alloc --detach --hold").strip()
    cluster.path(f"state/runs/{key}/plan.json").unlink()  # without it, no session can take over
    cluster.kill_at_once("_session")
    done = cluster.run(f"aicrun step --in {key} -- true", timeout=50)
    assert done.returncode == 75 and "nothing was started" in done.stderr, done.stderr


def test_a_step_survives_a_cut_connection_and_runs_once(cluster):
    runner = Runner(cluster)
    relay = runner.proxy()
    key = runner.sh("aicrun alloc --host head").strip()
    step = runner.spawn(
        f"exec aicrun step --in {key} -- sh -c 'cd {cluster.cwd}; echo once | tee -a ran; {GATE}; echo end'"
    )
    step.await_output("once")
    relay.signal("USR1")
    step.await_output("connected to head again")
    cluster.write("go", "")
    assert (step.wait(), step.stdout, cluster.read("ran")) == (0, "once\nend\n", "once\n")


def test_bad_requests_are_named(cluster):
    other = cluster.sh("aicrun submit --detach --hold -- true").strip()
    for line, words in {
        "step -- true": "which allocation?",
        "step --in nothing -- true": "there is no run nothing",
        f"step --in {other} -- true": "is no allocation",
        f"step --in {other} missing": "cannot read missing",
        f"step --in {other}": "either a FILE",
        "alloc -- true": "alloc takes no command",
        "alloc --array 1-2": "does not go with --array",
        "alloc -p nowhere": "partition",
        "alloc --send . --repo x": "takes the place of --repo",
        "alloc --send nowhere": "no such directory",
        "alloc --env '*'": "begin with a prefix",
    }.items():
        done = cluster.run(f"aicrun {line}")
        assert (done.returncode, done.stdout) == (125, "") and words in done.stderr, (line, done.stderr)
