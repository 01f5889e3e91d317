"""Only your GPUs, on a real Slurm. A neighbour holds the first three, and ROCr is the judge."""

import re

import pytest

from tests.rig import topologies
from tests.rig.cluster import GPU_FLAGS, seen
from tests.variants import thorough

constraints = pytest.mark.parametrize(
    "constrained", [thorough("yes"), pytest.param("no", marks=pytest.mark.cluster(constrain="no"))]
)


def sections(output):
    return [seen(part) for part in output.split("---")]


@pytest.mark.parametrize(
    "traits",
    [
        (pytest.param if (name, constrain) == ("no-ids", "no") else thorough)(
            None, marks=pytest.mark.cluster(topology=name, constrain=constrain), id=f"{name}-{constrain}"
        )
        for name in [*topologies.GENERATED, *topologies.captured()]
        for constrain in ("yes", "no")
    ],
)
def test_host_and_container_see_exactly_the_jobs_gpus(cluster, traits):
    cluster.neighbour(1)
    output = cluster.in_job(
        f"""
        aicrun exec -- sh -c 'hsa-agents; echo count $AICRUN_GPU_COUNT hip $HIP_VISIBLE_DEVICES cuda ${{CUDA_VISIBLE_DEVICES-unset}}'
        echo ---; aicrun exec -- docker run --rm --user 1000 {GPU_FLAGS} rig/rocm hsa-agents
        """,
        "--gres=gpu:3 -w node1",
    )
    assert sections(output) == [cluster.gpus(1, 3)] * 2
    assert "count 3 hip 0,1,2 cuda unset" in output


@pytest.mark.parametrize(
    "traits",
    [
        variant(None, marks=pytest.mark.cluster(gres_order=order, constrain=constrain), id=f"{order}-{constrain}")
        for variant, order, constrain in [
            (pytest.param, "autodetect", "no"),
            (thorough, "autodetect", "yes"),
            (thorough, "133 128 135 130 129", "yes"),
            (thorough, "kfd", "no"),
        ]
    ],
)
def test_gres_conf_sets_the_order_and_unlisted_gpus_are_not_ours(cluster, traits):
    cluster.neighbour()
    assert seen(cluster.in_job("aicrun exec -- hsa-agents")) == cluster.gpus(3, 2)


@constraints
def test_steps_and_bound_tasks_get_their_own_share(cluster, constrained):
    cluster.neighbour()
    output = cluster.in_job(
        """
        srun -n1 --gres=gpu:1 aicrun exec -- hsa-agents; echo ---
        srun -n1 --gres=none aicrun exec -- hsa-agents; echo ---
        srun -n2 --gpus-per-task=1 sh -c 'aicrun exec -- docker run --rm rig/rocm hsa-agents >task$SLURM_PROCID'
        cat task0; echo ---; cat task1
        """,
        "--gpus=2 -n2 -N1 -w node1",
    )
    assert sections(output) == [cluster.gpus(3, 1), [], cluster.gpus(3, 1), cluster.gpus(4, 1)]


@constraints
def test_each_node_of_a_job_resolves_for_itself_through_the_srun_shim(cluster, constrained):
    cluster.neighbour()
    cluster.write(
        "task", f"#!/bin/sh\ndocker run --rm {GPU_FLAGS} rig/rocm hsa-agents >$(hostname); hsa-agents >>$(hostname)"
    )
    cluster.in_job("aicrun exec -- sh -c 'srun -N2 ./task'", "-N2 --gres=gpu:2")
    assert seen(cluster.read("node1")) == cluster.gpus(3, 2) * 2
    assert seen(cluster.read("node2")) == cluster.gpus(0, 2) * 2


@pytest.mark.thorough
def test_shims_that_travel_with_path_do_not_carry_the_first_nodes_gpus(cluster):
    cluster.neighbour()
    run = f"docker run --rm {GPU_FLAGS} rig/rocm hsa-agents"
    output = cluster.in_job(f"aicrun exec -- $(command -v srun) -N1 -n1 -w node2 sh -c '{run}'", "-N2 --gres=gpu:2")
    assert seen(output) == cluster.gpus(0, 2)


@constraints
def test_variables_inherited_from_another_job_are_ignored(cluster, constrained):
    cluster.neighbour()
    stale = "SLURM_STEP_GPUS=0 SLURM_STEP_ID=0 HIP_VISIBLE_DEVICES=5 ROCR_VISIBLE_DEVICES=0"
    cluster.sh(f"{stale} sbatch --wait --gres=gpu:2 -w node1 -o out --wrap 'aicrun exec -- hsa-agents'")
    assert seen(cluster.read("out")) == cluster.gpus(3, 2)


@constraints
def test_an_adopted_login_has_only_the_job_id(cluster, constrained):
    cluster.neighbour()
    job = cluster.sbatch("cat /proc/self/cgroup; echo started; sleep 300", "--gres=gpu:2 -w node1").await_output(
        "started"
    )
    devices = next(line.split(":")[2] for line in job.output.splitlines() if ":devices:" in line)
    adopt = f"echo $$ >/sys/fs/cgroup/devices{devices}/cgroup.procs" if constrained == "yes" else "true"
    login = (
        f"setpriv --reuid ci --regid ci --init-groups env HOME=/home/ci SLURM_JOB_ID={job.id} aicrun exec -- hsa-agents"
    )
    assert seen(cluster.sh(f"{adopt}; unshare --uts sh -c 'hostname node1; {login}'", "root")) == cluster.gpus(3, 2)


def test_a_job_without_gpus_sees_none_and_its_container_is_told_what_to_add(cluster):
    job = cluster.sbatch(
        f"aicrun exec -- hsa-agents; aicrun exec -- docker run --rm {GPU_FLAGS} rig/rocm true; echo exit $?"
    )
    job.wait()
    assert seen(job.output) == []
    assert f"job {job.id} has no GPUs on node1, but the container asks for /dev/kfd" in job.output
    assert "sbatch --gpus=1" in job.output and "exit 125" in job.output


@pytest.mark.thorough
@constraints
def test_a_step_without_gpus_is_told_apart_from_its_job(cluster, constrained):
    container = f"aicrun exec -- docker run --rm {GPU_FLAGS} rig/rocm hsa-agents"
    done = cluster.run(f"srun --exclusive -w node1 {container}")
    assert done.returncode == 125
    assert re.search(r"step 0 of job \d+ has no GPUs on node1", done.stderr), done.stderr
    assert "none of the job's 8 GPUs" in done.stderr and "srun --gpus=1" in done.stderr
    assert seen(cluster.sh(f"srun --exclusive -w node1 --gpus=8 {container}")) == cluster.gpus(0, 8)


def test_gpus_narrows_and_a_nested_exec_cannot_widen(cluster):
    cluster.neighbour()
    output = cluster.in_job(
        """
        aicrun exec --gpus 1 -- aicrun exec -- docker run --rm rig/rocm hsa-agents
        aicrun exec --gpus 1 -- aicrun exec --gpus 2 -- hsa-agents || echo exit $?
        """
    )
    assert seen(output) == cluster.gpus(3, 2)[:1]
    assert "asks for more than the 1 GPU" in output and "exit 125" in output


def test_outside_a_job_on_this_host_it_refuses(cluster):
    done = cluster.run("SLURM_JOB_ID=999999 aicrun exec -- touch ran")
    assert (done.returncode, "job 999999 is unknown to Slurm" in done.stderr) == (125, True), done.stderr
    assert not cluster.path("ran").exists()


def test_a_gres_conf_that_changed_under_slurmd_is_a_conflict_that_shows_both_sides(cluster):
    cluster.neighbour()
    cluster.change("/etc/slurm/gres.conf", "Name=gpu File=/dev/dri/renderD[128-135]")
    output = cluster.in_job("aicrun exec -- hsa-agents || echo exit $?")
    assert "exit 125" in output and seen(output) == []
    assert "kernel: allows only renderD128 renderD134" in output and "IDX 3=renderD131 4=renderD132" in output


@constraints
def test_without_a_controller_or_gres_conf_only_the_kernels_word_is_enough(cluster, constrained):
    cluster.neighbour()
    silent = cluster.wrap("scontrol", "echo 'Unable to contact slurm controller' >&2; exit 1")
    cluster.write("conf/slurm.conf", cluster.sh("cat /etc/slurm/slurm.conf"))
    output = cluster.in_job(
        f"""
        {silent} aicrun exec -- hsa-agents || echo exit $?; echo ---
        SLURM_CONF=$PWD/conf/slurm.conf aicrun exec -- hsa-agents || echo exit $?
        """
    )
    assert sections(output) == [cluster.gpus(3, 2) if constrained == "yes" else []] * 2
    assert output.count("exit 125") == (0 if constrained == "yes" else 2)


@pytest.mark.cold
def test_gpus_env_docker_flags_and_dry_run_agree_with_exec(cluster):
    cluster.neighbour()
    output = cluster.in_job(
        f"""
        aicrun gpus >table; aicrun gpus --json >json
        (eval "$(aicrun env)"; hsa-agents); echo ---
        docker run --rm $(aicrun docker-flags) rig/rocm hsa-agents; echo ---
        aicrun exec --dry-run -- docker run --rm {GPU_FLAGS} rig/rocm hsa-agents >dry; sh dry
        """
    )
    assert sections(output) == [cluster.gpus(3, 2)] * 3
    listed = cluster.json("cat json")["gpus"]
    assert [(g["device"], g["scheduler_id"], g["ordinal"]) for g in listed] == [
        ("/dev/dri/renderD128", "3", 0),
        ("/dev/dri/renderD134", "4", 6),
    ]
    assert "GRES=gpu:2(IDX:3-4)" in cluster.read("table")
    assert not cluster.path(cluster.state).exists()


def test_a_snapshot_replays_without_the_cluster_and_holds_no_secret(cluster):
    cluster.neighbour()
    cluster.in_job(
        "TOKEN=hunter2 aicrun doctor --snapshot node.json; aicrun gpus --json >live",
        "--gres=gpu:2 -w node1 -J hunter2 --comment hunter2",
    )
    assert "hunter2" not in cluster.read("node.json")
    replayed = cluster.json(
        "unshare -m sh -c 'mount -t tmpfs none /sys; PATH= /run/rig/bin/aicrun gpus --json --snapshot node.json'",
        "root",
    )
    assert replayed == cluster.json("cat live")
