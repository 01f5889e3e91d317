"""Nothing left behind, however an exec in a job ends."""

import pytest

from tests.rig.cluster import GPU_FLAGS, STUBBORN
from tests.variants import thorough
from tests.waiting import until

PAYLOAD = f"docker run --name payload {GPU_FLAGS} rig/busybox {STUBBORN}"
LINUXPROC = pytest.param("linuxproc", marks=pytest.mark.cluster(proctrack="linuxproc"))
TRACKING = ["cgroup", LINUXPROC]


def start(cluster, line, options="--gres=gpu:1 -w node1"):
    return cluster.sbatch(line, options).await_output("started")


def exec_pid(cluster):
    return min(cluster.processes("aicrun exec"))


@pytest.mark.parametrize("tracking", [thorough("cgroup"), LINUXPROC])
@pytest.mark.parametrize("shape", [thorough("exec {}"), "{}; echo after"], ids=["is-the-script", "child-of-the-script"])
@pytest.mark.parametrize("cancel", [thorough("scancel"), "scancel -f -s KILL"])
def test_a_container_that_ignores_term_goes_with_its_job(cluster, tracking, shape, cancel):
    cluster.neighbour(container=True)
    job = start(cluster, shape.format(f"aicrun exec --grace 1 -- {PAYLOAD}"))
    cluster.sh(f"{cancel} {job.id}")
    cluster.assert_nothing_left()


@pytest.mark.parametrize("signal", ["TERM", thorough("INT"), thorough("HUP")])
def test_an_interrupted_exec_removes_its_worktree_and_cancels_its_job(cluster, signal):
    cluster.neighbour(container=True)
    repo, _ = cluster.repository({"test.sh": f"#!/bin/sh\nsetsid sleep 300 &\n{PAYLOAD}"})
    job = start(cluster, f"aicrun exec --grace 1 --repo {repo} -- ./test.sh; sleep 300")
    cluster.kill(signal, exec_pid(cluster))
    assert job.wait() == "CANCELLED"
    cluster.assert_nothing_left()


def test_a_signal_from_the_jobs_own_script_ends_only_that_exec(cluster):
    output = cluster.in_job(
        """
        set +e
        server() { rm -f up; $1 aicrun exec -- sh -c 'touch up; exec sleep 300' & until [ -e up ]; do sleep 0.05; done; }
        server 'timeout 300'; kill -ALRM $!; wait $!; echo timeout $?
        server; kill $!; wait $!; echo builtin $?
        server; /bin/kill -HUP $!; wait $!; echo program $?
        server; pid=$!; ( (kill $pid) & ); wait $pid; echo orphan $?
        server setsid; env -i setsid sh -c "kill $!; sleep 0.5"; wait $!; echo detached $?
        """
    )
    codes = [line for line in output.splitlines() if not line.startswith(("aicrun:", " "))]
    assert codes == ["timeout 124", "builtin 143", "program 129", "orphan 143", "detached 143"]
    cluster.assert_nothing_left()


def test_a_signal_from_the_users_own_login_cancels_the_job(cluster):
    job = start(cluster, "aicrun exec -- sh -c 'echo started; exec sleep 300'; sleep 300")
    pid = exec_pid(cluster)
    cluster.sh(f"kill {pid}; while kill -0 {pid} 2>/dev/null; do sleep 0.05; done")
    assert job.wait() == "CANCELLED"
    cluster.assert_nothing_left()


def test_keep_job_leaves_the_job_running(cluster):
    job = start(cluster, f"aicrun exec --keep-job --grace 1 -- {PAYLOAD}; echo exit $?; sleep 300")
    cluster.kill("TERM", exec_pid(cluster))
    job.await_output("exit 143")
    assert job.state == "RUNNING"
    until(lambda: not cluster.containers())


def test_an_interactive_allocation_is_not_cancelled(cluster):
    shell = cluster.spawn(
        "salloc --gres=gpu:1 sh -c \"srun aicrun exec -- sh -c 'echo started; sleep 300'; echo exit \\$?; sleep 300\""
    )
    shell.await_output("started")
    cluster.kill("TERM", min(cluster.processes("python.*aicrun exec")))
    shell.await_output("exit 143")
    assert cluster.sh("squeue -h -o %T").split() == ["RUNNING"]


@pytest.mark.parametrize("guard", ["true", thorough("false")])
def test_sigkill_to_exec_alone_leaves_nothing(cluster, guard):
    cluster.neighbour(container=True)
    repo, _ = cluster.repository({"test.sh": f"#!/bin/sh\nsetsid sleep 301 &\n{PAYLOAD}"})
    job = start(cluster, f"AICRUN_GUARD={guard} aicrun exec --grace 1 --repo {repo} -- ./test.sh; sleep 300")
    cluster.kill("KILL", exec_pid(cluster))
    until(
        lambda: cluster.leftovers().keys() == {"jobs", "processes"} and not cluster.processes("sleep 301|aicrun exec")
    )
    assert job.state == "RUNNING"


def test_where_the_guard_is_forbidden_it_warns_once_and_the_next_exec_cleans_up(cluster):
    cluster.neighbour(container=True)
    forbidding = cluster.wrap("docker", '[[ $* == *aicrun-guard-* ]] && { echo "denied by policy" >&2; exit 125; }')
    cluster.write("test.sh", f"#!/bin/sh\ndocker run --rm rig/busybox true\n{PAYLOAD}")
    job = start(cluster, f"{forbidding} aicrun exec -- ./test.sh; true")
    assert job.output.count("running without a guard container: denied by policy") == 1
    cluster.sh(f"scancel {job.id}")
    job.wait()
    assert cluster.containers() == ["payload"]
    cluster.in_job("aicrun exec -- true")
    cluster.assert_nothing_left()


def test_the_guard_has_no_capabilities_and_binds_only_the_socket(cluster):
    start(cluster, f"aicrun exec -- {PAYLOAD}")
    guard = cluster.json("docker inspect $(docker ps -q --filter label=aicrun.guard)")[0]
    assert guard["HostConfig"]["CapDrop"] == ["ALL"]
    assert [mount["Destination"] for mount in guard["Mounts"]] == ["/engine.sock"]


@pytest.mark.thorough
def test_a_scripts_background_containers_and_networks_end_with_its_exec(cluster):
    cluster.write(
        "test.sh",
        "#!/bin/sh\ndocker network create ours\nfor n in 1 2 3; do docker run -d --net ours rig/busybox sleep 300 & done; wait",
    )
    cluster.in_job(
        "aicrun exec --grace 0 -- ./test.sh; docker ps -aq --filter label=aicrun.exec >containers; docker network ls >networks"
    )
    assert cluster.read("containers") == "" and "ours" not in cluster.read("networks")


def test_a_failure_to_clean_up_is_a_warning_and_no_failure(cluster):
    failing = cluster.wrap("docker", '[[ $1 == rm ]] && { echo "device or resource busy" >&2; exit 1; }')
    output = cluster.in_job(f"{failing} AICRUN_GUARD=false aicrun exec -- docker run rig/busybox true")
    assert output.count("warning:") == 1 and "could not be removed" in output
    cluster.in_job("aicrun exec -- docker run --rm rig/busybox true")
    cluster.assert_nothing_left()


@pytest.mark.parametrize("tracking", ["cgroup", thorough("linuxproc", marks=LINUXPROC.marks)])
def test_a_detached_container_serves_later_commands_and_goes_with_the_job(cluster, tracking):
    output = cluster.in_job(
        """
        id=$(aicrun exec -- docker run -d --name server rig/rocm sleep 300)
        docker exec server hsa-agents
        aicrun exec -- docker exec $id echo still there
        """
    )
    assert output.count("renderD") == 2 and "still there" in output
    cluster.assert_nothing_left()


@pytest.mark.thorough
@pytest.mark.parametrize("tracking", TRACKING)
def test_a_container_that_a_step_has_detached_goes_with_the_job(cluster, tracking):
    job = start(cluster, "srun aicrun exec -- docker run -d --name kept rig/busybox sleep 300; echo started; sleep 300")
    assert "kept" in cluster.containers()
    cluster.sh(f"scancel {job.id}")
    cluster.assert_nothing_left()


def test_docker_run_it_gets_the_terminal(cluster):
    cluster.write(
        "inner",
        "#!/bin/sh\naicrun exec -- docker run --rm -it rig/busybox sh -c 'test -t 0 && echo on a tty; exit 7'\necho exit $?",
    )
    output = cluster.in_job("script -qec ./inner /dev/null")
    assert "on a tty" in output and "exit 7" in output


def test_an_interrupted_array_task_cancels_only_itself(cluster):
    script = "[ $SLURM_JOB_ID != $SLURM_ARRAY_JOB_ID ] || aicrun exec -- sh -c 'echo started; sleep 300'; sleep 300"
    base = start(cluster, script, "--array 0-1")
    cluster.kill("TERM", exec_pid(cluster))
    until(lambda: base.id not in cluster.jobs())
    assert cluster.sh("squeue -h -o %T").split() == ["RUNNING"]


def test_ending_a_step_leaves_its_job(cluster):
    rank = "sh -c 'touch up$SLURM_PROCID; [ $SLURM_PROCID = 0 ] || exec sleep 300; until [ -e up1 ]; do sleep 0.05; done; exit 3'"
    assert "went on" in cluster.in_job(f"srun -K -n2 aicrun exec -- {rank} || echo went on", "-n2")


def test_a_job_is_not_left_to_run_in_a_worktree_that_is_about_to_go(cluster):
    repo, _ = cluster.repository({"file": ""})
    assert "would outlive the worktree" in cluster.in_job(f"aicrun exec --repo {repo} -- sbatch --wrap true || true")
