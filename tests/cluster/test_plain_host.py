"""A plain host's locks last as long as the GPUs are in use, and waiters are served in order."""

import pytest

from tests.rig.cluster import EXEC_AND_WATCHDOG, GATE, seen
from tests.variants import thorough

LOCAL = "export AICRUN_SCHEDULER=local;"


def hold(cluster, command=f"sh -c 'echo started; {GATE}'", user="ci"):
    holder = cluster.spawn(f"{LOCAL} exec aicrun exec -- {command}", user)
    holder.await_output("started")
    return holder


def wait_for_gpus(cluster, command, flags="--gpus 8"):
    waiter = cluster.spawn(f"{LOCAL} exec aicrun exec {flags} -- {command}")
    waiter.await_output("waiting for")
    return waiter


def test_the_remains_of_ones_own_run_are_ended_first(cluster):
    hold(cluster, "sh -c 'echo $$ >pid; echo started; exec sleep 300'")
    waiter = wait_for_gpus(cluster, "sh -c '! kill -0 $(cat pid)'")
    cluster.kill_at_once(f"{EXEC_AND_WATCHDOG}-- ")
    assert waiter.wait() == 0


@pytest.mark.thorough
@pytest.mark.parametrize("remains", ["a process", "a container"])
def test_the_remains_of_a_colleagues_run_are_waited_for(cluster, remains):
    work = f"echo started; {GATE}"
    if remains == "a container":
        server = f"aicrun exec -- docker run -d -v $PWD:/w -w /w rig/busybox sh -c '{work}'"
        cluster.spawn(f"{LOCAL} AICRUN_GUARD=false {server}; echo started; sleep 300", "other").await_output("started")
    else:
        hold(cluster, f"sh -c '{work}'", "other")
    cluster.kill_at_once(EXEC_AND_WATCHDOG, "other")
    waiter = wait_for_gpus(cluster, "test -e go")
    assert ("a container that other" in waiter.stderr) == (remains == "a container")
    cluster.write("go", "")
    assert waiter.wait() == 0


@pytest.mark.parametrize("killed", [False, True], ids=["alone", "and exec is killed"])
def test_deleting_the_lock_files_frees_nothing(cluster, killed):
    hold(cluster, user="other")
    cluster.sh("rm -r /run/lock/aicrun", "root")
    if killed:
        cluster.kill_at_once(EXEC_AND_WATCHDOG, "other")
    waiter = wait_for_gpus(cluster, "test -e go")
    cluster.write("go", "")
    assert waiter.wait() == 0


def test_waiters_are_served_in_order_and_one_that_is_stopped_is_passed_over(cluster):
    hold(cluster)
    waiters = [wait_for_gpus(cluster, f"sh -c 'echo {number} >>order'") for number in range(6)]
    waiters[0].signal("STOP")
    cluster.write("go", "")
    assert [waiter.wait() for waiter in waiters[1:]] == [0] * 5
    waiters[0].signal("CONT")
    assert waiters[0].wait() == 0 and cluster.read("order").split() == list("123450")


@pytest.mark.parametrize(
    "line",
    [
        "aicrun exec --queue-timeout 1",
        thorough("AICRUN_QUEUE_TIMEOUT=1 aicrun exec"),
        thorough("aicrun submit --queue-timeout 1"),
    ],
)
def test_the_queue_timeout_applies(cluster, line):
    hold(cluster)
    done = cluster.run(f"{LOCAL} {line} -- true", timeout=60)
    assert done.returncode == 124 and "--queue-timeout" in done.stderr


@pytest.mark.parametrize("outer", ["run", "exec --gpus 2"])
def test_runs_inside_a_run_share_out_its_gpus(cluster, outer):
    cluster.write("job.sh", "#!/bin/sh\nhsa-agents; touch $1; until [ -e a -a -e b ]; do sleep 0.05; done")
    inner = "aicrun submit --gpus 1 -- ./job.sh"
    output = cluster.run(f"{LOCAL} aicrun {outer} -- sh -c '{inner} a & {inner} b; wait'", timeout=60).stdout
    assert sorted(seen(output)) == ["renderD128", "renderD129"]
    assert "within" not in cluster.sh("ls /run/lock/aicrun")


@pytest.mark.thorough
def test_entering_a_detached_container_shares_its_gpus(cluster):
    server = "aicrun exec --gpus 2 --grace 0 -- docker run -d --name srv rig/rocm sleep 300"
    login = cluster.spawn(
        f"{LOCAL} {server}; aicrun exec --gpus 2 -- docker exec -e HIP_VISIBLE_DEVICES=1 srv sh -c 'echo started; sleep 300'; true"
    )
    login.await_output("started")
    assert len(seen(cluster.sh(f"{LOCAL} aicrun exec --gpus 6 --queue-timeout 30 -- hsa-agents", "other"))) == 6


@pytest.mark.thorough
def test_a_session_that_holds_gpus_does_not_queue_behind_one_who_waits_for_them(cluster):
    server = "aicrun exec --gpus 1 --grace 0 -- docker run -d rig/busybox sleep 300"
    login = cluster.spawn(f"{LOCAL} {server}; echo started; {GATE}; aicrun exec --gpus 1 -- true; exit $?")
    login.await_output("started")
    waiter = wait_for_gpus(cluster, "true")
    cluster.write("go", "")
    assert (login.wait(), waiter.wait()) == (0, 0)


def test_a_lock_folder_that_an_inner_run_makes_again_is_open_to_all(cluster):
    cluster.sh(f"{LOCAL} aicrun exec --gpus 2 -- sh -c 'sudo rm -r /run/lock/aicrun; aicrun submit --gpus 1 -- true'")
    cluster.sh(f"{LOCAL} aicrun exec --gpus 1 -- true", "other")
