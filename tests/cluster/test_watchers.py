"""A watcher that is lost is replaced, and no loss but its own ends a live run."""

import json
import os

import pytest

from aicrun.containers.helpers import IMAGE as GUARD_IMAGE
from tests.rig.cluster import EXEC_AND_WATCHDOG, GATE, STUBBORN
from tests.variants import thorough
from tests.waiting import until

SERVER = f"docker run -d --name payload rig/busybox {STUBBORN}"
GUARD_CLIENT = "docker run --interactive"


def start(cluster, shape="script", prefix=""):
    line = (
        f"sh -c 'docker run -d --name payload rig/busybox sleep 300; echo started; {GATE}'"
        if shape == "script"
        else SERVER
    )
    return cluster.sbatch(f"{prefix} aicrun exec --grace 0 -- {line}; echo started, exit $?; {GATE}").await_output(
        "started"
    )


def await_new_guard(cluster, old):
    until(
        lambda: len(now := cluster.guards()) == 1 and now != old and cluster.processes(GUARD_CLIENT),
        explain=cluster.guards,
    )
    until(
        lambda: all(
            json.loads(path.read_text())["guard"]["pid"] in cluster.processes()
            for path in cluster.path("state/runs").glob("*/engines/d*")
        )
    )


@pytest.mark.parametrize("shape", ["script", thorough("detached")])
@pytest.mark.parametrize(
    "loss", [thorough("a neighbour removes it"), "the engine restarts", thorough("its client is killed")]
)
def test_a_lost_guard_is_replaced(cluster, shape, loss):
    job, old = start(cluster, shape), cluster.guards()
    if "neighbour" in loss:
        cluster.sh(f"docker rm -f {old[0]}", "other")
    elif "engine" in loss:
        cluster.restart_engine()
    else:
        cluster.kill("KILL", *cluster.processes(GUARD_CLIENT))
    await_new_guard(cluster, old)
    assert cluster.sh("docker inspect -f '{{.State.Running}}' payload") == "true\n"
    cluster.sh(f"scancel -f -s KILL {job.id}")
    cluster.assert_nothing_left()


@pytest.mark.thorough
@pytest.mark.parametrize(
    "prefix",
    [
        "",
        thorough(
            "sudo -E unshare --pid --fork --mount-proc setpriv --reuid ci --regid ci --init-groups env PATH=$PATH"
        ),
    ],
    ids=["plain", "own PID namespace"],
)
def test_a_guard_without_its_client_spares_a_live_run_and_still_sees_its_end(cluster, prefix):
    refusing = cluster.wrap(
        "docker",
        f"[[ $* == *--name=aicrun-guard-* && -e {cluster.cwd}/refused ]] && {{ echo >>{cluster.cwd}/refused; exit 125; }}",
    )
    job = start(cluster, prefix=f"{refusing}; {prefix}")
    cluster.write("refused", "")
    cluster.kill("KILL", *cluster.processes(GUARD_CLIENT))
    job.await_output("the guard container was lost, and no new one has started yet")
    assert "payload" in cluster.containers()
    cluster.sh(f"scancel -f -s KILL {job.id}")
    until(lambda: not cluster.containers())


def test_a_typed_docker_run_keeps_four_processes_and_gets_each_signal_once(cluster):
    counting = 'n=0; trap "n=\\$((n+1)); echo got \\$n" USR1; trap "exit \\$n" USR2; echo started'
    command = f"docker run --rm rig/busybox sh -c '{counting}; while :; do sleep 0.05; done'"
    run = cluster.spawn(f"exec aicrun exec --scheduler local --gpus 0 -- {command}")
    run.await_output("started")
    [client] = cluster.processes(r"^\S*docker run .*rig/busybox")
    [guard_client] = cluster.processes(GUARD_CLIENT)
    ours = cluster.processes(EXEC_AND_WATCHDOG)
    assert len(ours) == 2 and len(cluster.guards()) == 1
    assert {pid for pid, line in cluster.processes().items() if not line.startswith("sh -c exec")} == {
        *ours,
        guard_client,
        client,
    }, cluster.processes()
    for count, targets in enumerate([[run.pid], ["--", -run.pid], [client, *ours.keys() - {run.pid}, run.pid]], 1):
        cluster.kill("USR1", *targets)
        run.await_output(f"got {count}")
    run.signal("USR2")
    assert run.wait() == 3, run.stdout
    cluster.assert_nothing_left()


def test_a_run_whose_streams_are_cut_with_its_watchdog_does_not_pass(cluster):
    run = cluster.spawn(f"exec aicrun exec --scheduler local --gpus 0 --grace 0 -- docker run rig/busybox {STUBBORN}")
    run.await_output("started")
    cluster.kill("KILL", max(cluster.processes(EXEC_AND_WATCHDOG)))
    assert run.wait() != 0
    cluster.assert_nothing_left()


def test_a_lost_watchdog_is_replaced(cluster):
    start(cluster, prefix="AICRUN_GUARD=false")
    first, watchdog = sorted(cluster.processes("python.*aicrun exec"))
    cluster.kill("KILL", watchdog)
    until(lambda: set(cluster.processes("python.*aicrun exec")) - {first, watchdog})
    cluster.kill("KILL", first)
    until(lambda: not cluster.containers())


@pytest.mark.parametrize("verb", ["exec --scheduler local --gpus 1", thorough("submit"), thorough("run")])
def test_a_machine_of_the_same_name_ends_no_live_run(cluster, verb):
    run = cluster.spawn(
        f"exec aicrun {verb} -- sh -c 'docker run -d --name payload rig/busybox sleep 300; echo started; {GATE}; docker exec payload true'"
    )
    run.await_output("started\n")
    for command in (
        "aicrun exec --scheduler local --gpus 0 -- docker run --rm rig/busybox true",
        "aicrun cleanup --orphans",
    ):
        assert cluster.as_twin(command).returncode == 0
    cluster.write("go", "")
    assert run.wait() == 0 and "takes over" not in run.stderr, run.stderr


def test_after_a_real_reboot_the_run_is_torn_down(cluster):
    repo, _ = cluster.repository({"file": ""})
    run = cluster.spawn(f"exec aicrun exec --scheduler local --repo {repo} -- sh -c 'echo started; sleep 300'")
    run.await_output("started\n")
    cluster.kill_at_once(f"{EXEC_AND_WATCHDOG}|^sleep|^sh -c echo")
    for path in cluster.path("state/runs").glob("*/*"):
        os.utime(path, (0, 0))
    assert "tore down the run" in cluster.as_twin("aicrun cleanup --orphans").stdout
    assert not cluster.leftovers()


@pytest.mark.thorough
def test_a_container_that_a_new_watchdog_holds_is_not_taken_for_abandoned(cluster):
    slow = cluster.wrap("docker", f"[[ $* == *payload* && $1 == run ]] && {{ touch starting; {GATE}; }}")
    later = "aicrun exec -- docker run --rm rig/busybox true; docker exec payload echo still there"
    job = cluster.sbatch(f"{slow} aicrun exec --grace 0 -- {SERVER}; {later}")
    until(cluster.path("starting").exists)
    cluster.kill("KILL", max(cluster.processes(EXEC_AND_WATCHDOG)))
    cluster.write("go", "")
    assert job.wait() == "COMPLETED" and "still there" in job.output


@pytest.mark.thorough
@pytest.mark.parametrize("guard", ["true", thorough("false")])
def test_a_helper_container_that_a_kill_leaves_unstarted_goes_too(cluster, guard):
    stuck = f'$real create "${{@:2}}"; touch {cluster.cwd}/created; exec sleep 300'
    path = cluster.wrap("docker", f"[[ $* != */chown* || -e {cluster.cwd}/created ]] || {{ {stuck}; }}")
    repo, _ = cluster.repository({"work": "#!/bin/sh\ndocker run --rm -v $PWD:/w rig/busybox mkdir -p /w/roots/own"})
    run = cluster.spawn(f"{path} AICRUN_GUARD={guard} exec aicrun submit --repo {repo} -- ./work")
    until(cluster.path("created").exists, explain=lambda: run.stderr)
    cluster.sh(f"scancel -f -s KILL {run.job}")
    run.wait()
    if guard == "false":
        assert "removed container" in cluster.sh("srun -w node1 aicrun cleanup --orphans")
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_the_first_execs_on_an_engine_leave_one_image_for_their_guards(cluster):
    cluster.sh(f"docker rmi -f {GUARD_IMAGE}")
    path = cluster.wrap("docker", f'[ "$1" != import ] || (cd {cluster.cwd}; {GATE})')
    line = f"{path} exec aicrun exec --scheduler local --gpus 0 -- docker run --rm rig/busybox true"
    runs = [cluster.spawn(line) for _ in range(3)]
    for run in runs:
        run.await_output("waiting for (docker import|another job)")
    cluster.write("go", "")
    assert [run.wait() for run in runs] == [0] * 3 and not any("warning" in run.stderr for run in runs)
    assert cluster.sh("docker images --format {{.Repository}}:{{.Tag}} | grep -v ^rig/").split() == [GUARD_IMAGE]


@pytest.mark.thorough
def test_a_job_that_hangs_while_it_makes_the_guards_image_holds_up_no_other_for_good(cluster):
    cluster.sh(f"docker rmi -f {GUARD_IMAGE}")
    path = cluster.wrap("docker", f'[ "$1" != import ] || {{ touch {cluster.cwd}/importing; exec sleep 300; }}')
    ours = "aicrun exec --scheduler local --gpus 0 --"
    hung = cluster.spawn(f"{path} exec {ours} docker run --rm rig/busybox true")
    until(cluster.path("importing").exists)
    hung.signal("STOP")
    assert GUARD_IMAGE in cluster.sh(f"{ours} sh -c 'docker run --rm rig/busybox true; docker ps'")
