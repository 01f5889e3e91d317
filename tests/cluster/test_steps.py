"""A step's containers are there for the later steps of its job, and go when the job does."""

import os

import pytest

from tests.rig.cluster import GATE, GPU_FLAGS, STUBBORN, seen
from tests.variants import thorough, thorough_except
from tests.waiting import until

START = f"docker run -d --name server-$(hostname) {GPU_FLAGS} rig/rocm sleep 3000"
# Under salloc no process of the job stays on any node, so there the guard has to ask the controller.
JOBS = {
    "submit": ("aicrun submit -N2 --gres=gpu:2 -- ./job.sh", ""),
    "sbatch": ("sbatch --wait -N2 --gres=gpu:2 job.sh", "aicrun exec --"),
    "salloc": ("salloc -N2 --gres=gpu:2 ./job.sh", "aicrun exec --"),
    "run salloc": ("aicrun run -- salloc -N2 --gres=gpu:2 ./job.sh", ""),
    "exec under submit": ("aicrun submit -N2 --gres=gpu:2 -- ./job.sh", "aicrun exec --"),
}


def start(cluster, kind):
    command, prefix = JOBS[kind]
    script = f"""
        #!/bin/bash -e
        srun bash -c '{prefix} {START}'
        touch started; {GATE}
        srun bash -c '{prefix} docker exec server-$(hostname) hsa-agents >$(hostname)'
    """
    cluster.write("job.sh", script)
    run = cluster.spawn(f"exec {command}")
    until(cluster.path("started").exists, explain=lambda: run.stdout + run.stderr)
    return run


@pytest.mark.parametrize("kind", thorough_except(JOBS, "submit"))
def test_later_steps_find_them_and_nobody_takes_them_for_orphans(cluster, kind):
    cluster.neighbour(container=True)
    start(cluster, kind)
    until(lambda: len(cluster.guards()) == 2)
    cluster.sh("aicrun cleanup --orphans || true")
    cluster.in_job("aicrun exec -- docker run --rm rig/busybox true", "--gres=gpu:1")
    other = cluster.sbatch("aicrun exec -- docker rm -f server-node1", "", "other")
    assert other.wait() == "COMPLETED" and "passed over container server-node1" in other.output
    cluster.write("go", "")
    cluster.assert_nothing_left()
    assert [seen(cluster.read(node)) for node in ("node1", "node2")] == [cluster.gpus(3, 2), cluster.gpus(0, 2)]


@pytest.mark.parametrize("kind", ["submit", thorough("sbatch"), thorough("salloc")])
def test_they_go_when_the_job_is_killed_between_steps(cluster, kind):
    cluster.neighbour(container=True)
    start(cluster, kind)
    [job] = cluster.jobs()
    cluster.sh(f"scancel --signal=KILL {job}")
    until(lambda: not cluster.containers())
    cluster.write("go", "")
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_a_silent_controller_does_not_end_them(cluster):
    cluster.sh("mkfifo asked")  # the guard sees the folders of LD_LIBRARY_PATH, read-only
    path = cluster.wrap("squeue", f"[ ! -e {cluster.cwd}/silent ] || {{ echo >{cluster.cwd}/asked; exit 1; }}")
    cluster.write("job.sh", f"#!/bin/bash -e\nsrun aicrun exec -- {START}; touch silent; {GATE}")
    cluster.spawn(f"{path} LD_LIBRARY_PATH=$PWD exec salloc --gres=gpu:1 ./job.sh")
    cluster.sh("exec 3<>asked; for _ in 1 2 3; do read -u 3; done; rm silent")
    assert "server-head" in cluster.containers()
    cluster.sh("touch go")
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_a_script_in_a_step_may_leave_a_stack_for_the_next(cluster):
    if cluster.run("docker compose version").returncode:
        pytest.skip("compose is not installed")
    cluster.write("compose.yaml", "services: {app: {image: rig/busybox, command: sleep 3000, network_mode: none}}")
    steps = "srun sh -c 'docker compose up -d; exit 1'; srun sh -c 'docker compose exec -T app echo there'"
    assert cluster.sh(f'aicrun submit -- sh -c "{steps}"').endswith("there\n")
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_the_guard_goes_once_the_script_has_removed_them(cluster):
    job = cluster.sbatch(
        f"srun aicrun exec -- {START}; docker rm -f server-node1; echo removed; {GATE}", "--gres=gpu:1"
    )
    job.await_output("removed")
    until(lambda: not cluster.containers())


def test_a_step_that_is_killed_takes_its_container_along(cluster):
    job = cluster.sbatch(f"aicrun exec -- srun docker run --rm rig/busybox {STUBBORN}; {GATE}").await_output("started")
    cluster.sh(f"scancel --signal=KILL {job.id}.0")
    until(lambda: not cluster.containers())
    assert job.state == "RUNNING"


@pytest.mark.thorough
def test_a_step_that_passes_after_an_early_term_leaves_its_container(cluster):
    script = f"""
        #!/bin/bash
        srun bash -c '{START}; trap "exit 0" TERM; touch up; sleep 300 & wait' &
        until [ -e up ]; do sleep 0.05; done
        scancel --signal=TERM $SLURM_JOB_ID; wait
        srun docker exec server-node1 echo there
    """
    assert cluster.sh(f"aicrun submit -w node1 --gpus 1 -- {cluster.write('job.sh', script)}").endswith("there\n")
    cluster.assert_nothing_left()


def test_without_a_guard_they_end_with_the_step_and_a_warning(cluster):
    done = cluster.run(f"AICRUN_GUARD=0 aicrun submit --grace 0 --gpus 1 -- sh -c 'srun {START}; docker ps -q | wc -l'")
    assert "containers end with it" in done.stdout and done.stdout.endswith("\n0\n")


if spur := os.environ.get("AICRUN_TEST_SPUR"):

    @pytest.mark.cluster(spur=spur)
    def test_on_spur(cluster):
        cluster.write("job.sh", f"#!/bin/bash -e\nsrun {START}\nsrun docker exec server-node1 hsa-agents; sleep 300")
        run = cluster.spawn("exec aicrun submit -w node1 --gpus 2 -- ./job.sh")
        until(lambda: seen(run.stdout) == cluster.gpus(0, 2), explain=lambda: run.stdout + run.stderr)
        cluster.sh(f"scancel {run.job}")
        assert run.wait() == 143
        cluster.assert_nothing_left()
