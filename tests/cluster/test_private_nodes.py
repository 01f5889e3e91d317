"""PrivateData=nodes: Slurm tells users nothing about nodes, and `scontrol -d` crashes up to release 24.05."""

import pytest

from tests.cluster.test_allocation import sections
from tests.rig.cluster import GPU_FLAGS, seen
from tests.variants import thorough

pytestmark = [
    pytest.mark.cluster(slurm_extra="PrivateData=nodes", gres_order="autodetect"),
    pytest.mark.parametrize("traits", [thorough("yes"), pytest.param("no", marks=pytest.mark.cluster(constrain="no"))]),
]


def test_a_script_and_its_steps_get_their_gpus_and_no_core_file(cluster, traits):
    cluster.neighbour()
    cluster.write("task.sh", "#!/bin/sh\naicrun exec -- hsa-agents >task$SLURM_PROCID\n")
    output = cluster.in_job(
        f"""
        ulimit -c $(ulimit -Hc)
        aicrun exec -- docker run --rm {GPU_FLAGS} rig/rocm hsa-agents; echo ---
        srun -n1 --gres=gpu:1 aicrun exec -- hsa-agents; echo ---
        srun -n1 --gres=none aicrun exec -- hsa-agents; echo ---
        srun -n2 --gpus-per-task=1 ./task.sh; cat task1; echo ---
        aicrun exec -- sh -c 'srun -n1 --gres=gpu:1 hsa-agents'
        aicrun exec -- sh -c 'ulimit -c' >limit; ulimit -c | cmp - limit
        """,
        "--gres=gpu:2 -n2 -N1 -w node1",
    )
    assert sections(output) == [cluster.gpus(3, 2), cluster.gpus(3, 1), [], cluster.gpus(4, 1), cluster.gpus(3, 1)]
    assert not list(cluster.path("").glob("core*"))


@pytest.mark.parametrize("count", [thorough(0), 3, thorough(8)])
def test_submit_works_from_no_gpu_to_the_whole_node(cluster, traits, count):
    wanted = f"--gres=gpu:{count}" if count else ""
    output = cluster.sh(f"SLURM_JOB_GPUS=7 aicrun submit {wanted} -w node1 -- hsa-agents")
    assert seen(output) == cluster.gpus(0, count)


@pytest.mark.parametrize(
    "start",
    [
        "SLURM_JOB_GPUS=0,1",
        thorough("export SLURM_JOB_GPUS=0,1; exec"),
        thorough("unset SLURM_JOB_GPUS; exec"),
        thorough("srun env SLURM_STEP_GPUS=0,1"),
        thorough("srun bash -c 'SLURM_STEP_GPUS=0,1 exec bash -c \"$*; exit\"' bash"),
    ],
)
def test_a_variable_that_the_script_has_changed_gives_its_own_gpus_or_a_refusal(cluster, traits, start):
    cluster.neighbour()
    job = cluster.sbatch(f"{start} aicrun exec -- hsa-agents", "--gres=gpu:2 -w node1")
    job.wait()
    assert "cannot tell which GPUs are ours" in job.output or seen(job.output) == cluster.gpus(3, 2), job.output


def test_a_step_without_gpus_does_not_keep_those_in_an_inherited_variable(cluster, traits):
    cluster.neighbour()
    assert seen(cluster.sh("SLURM_STEP_GPUS=0 SLURM_JOB_GPUS=0 srun -w node1 aicrun exec -- hsa-agents")) == []


@pytest.mark.thorough
def test_a_snapshot_replays(cluster, traits):
    cluster.neighbour()
    cluster.in_job("aicrun doctor --snapshot node.json; aicrun gpus --json >live")
    assert cluster.json("aicrun gpus --json --snapshot node.json") == cluster.json("cat live")


@pytest.mark.thorough
def test_a_broken_node_is_avoided_unless_the_other_is_down(cluster, traits):
    fault = "sh -c 'echo CUDA error: uncorrectable ECC error encountered; exit 1'"
    for _ in range(3):
        cluster.run(f"aicrun submit --gpus 1 -w node1 -- {fault}")
    assert cluster.sh("aicrun submit -- hostname") == "node2\n"
    cluster.afterwards("scontrol update nodename=node2 state=resume")
    cluster.sh("scontrol update nodename=node2 state=drain reason=test", "root")
    assert cluster.sh("aicrun submit --queue-timeout 60 -- hostname") == "node1\n"
