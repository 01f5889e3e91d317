"""Masks that do not fight the script, judged by AMD's HIP runtime. The differential suite has the usual shapes."""

import re

import pytest

from tests.rig.cluster import GATE, GPU_FLAGS, TOOLS, seen

pytestmark = pytest.mark.cluster(distinct="yes")
unconfined = pytest.mark.cluster(constrain="no")
anywhere = pytest.mark.parametrize("site", ["confined", pytest.param("unconfined", marks=unconfined)])
HIDDEN = "CUDA_VISIBLE_DEVICE${S-S}"  # as a library would set it, where no script shows it
LAUNCHERS = {
    "mpich": f"{TOOLS}-mpich/bin/mpiexec -n 2 -ppn 1",
    "openmpi": f"{TOOLS}-openmpi/bin/mpirun -n 2 --map-by node -x ROCR_VISIBLE_DEVICES",
}


@pytest.fixture(autouse=True)
def beside_a_neighbour(cluster):
    if not (cluster.dir / "hip").exists():
        pytest.skip("hip is not installed")
    cluster.neighbour()


@anywhere
def test_workers_get_a_gpu_each(cluster, site):
    cluster.write("start.sh", "#!/bin/bash\n. $(dirname $0)/loop.sh")
    cluster.write("loop.sh", "for i in 0 1; do CUDA_VISIBLE_DEVICES=$i hip-devices; done")
    output = cluster.in_job("aicrun exec -- ./start.sh")
    assert seen(output) == cluster.gpus(3, 2) and "warning" not in output


@anywhere
@pytest.mark.parametrize("outer", ["", "aicrun exec --"])
def test_a_mask_in_front_of_exec_picks_from_the_jobs_gpus(cluster, site, outer):
    script = """
        #!/bin/bash
        for name in HIP CUDA; do for i in 1 0; do env ${name}_VISIBLE_DEVICES=$i aicrun exec -- hip-devices; done; done
        for gpu in ${ROCR_VISIBLE_DEVICES//,/ }; do ROCR_VISIBLE_DEVICES=$gpu aicrun exec -- hip-devices; done
        CUDA_VISIBLE_DEVICES= aicrun exec -- hip-devices
    """
    output = cluster.in_job(f"{outer} {cluster.write('each.sh', script)}")
    first, second = cluster.gpus(3, 2)
    assert seen(output) == [second, first, second, first, first, second] and "warning" not in output


@anywhere
def test_a_mask_that_means_none_of_ours_is_overridden_with_a_warning(cluster, site):
    output = cluster.in_job("HIP_VISIBLE_DEVICES=7 aicrun exec -- hip-devices; true")
    assert seen(output) == cluster.gpus(3, 2) and "HIP_VISIBLE_DEVICES=7 is overridden" in output


def test_a_hidden_cuda_mask_gets_one_warning_and_the_setting_mends_it(cluster):
    cluster.write("worker", f"#!/bin/sh\n{GATE}; hip-devices")
    loop = f"aicrun exec -- bash -c 'for i in 1 0; do env {HIDDEN}=$i ./worker; done'"
    job = cluster.sbatch(f"{loop}; AICRUN_MASKS=rocr,cuda {loop}", "--gres=gpu:2 -w node1")
    job.await_output("overrides that")
    cluster.write("go", "")
    first, second = cluster.gpus(3, 2)
    assert job.wait() == "COMPLETED" and seen(job.output) == [first, second, first, second, second, first]
    assert job.output.count("warning") == 1 and 'masks = "rocr,cuda"' in job.output


@unconfined
def test_no_setting_and_no_unset_leads_to_a_neighbours_gpu(cluster):
    output = cluster.in_job("""
        AICRUN_MASKS=hip aicrun exec -- hip-devices
        aicrun exec -- bash -c 'unset ROCR_VISIBLE_DEVICES; hip-devices'
    """)
    assert seen(output) == cluster.gpus(3, 2) * 2 and "though `masks` leaves it out" in output


@unconfined
@pytest.mark.parametrize(
    "line",
    [
        "ROCR_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES env -u CUDA_VISIBLE_DEVICES hip-devices",
        "env -i PATH=$PATH CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES hip-devices",
        "export HIP_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES; for v in ROCR_VISIBLE_DEVICES; do unset $v; done; hip-devices",
        "set -e; echo $((29500 + ${ROCR_VISIBLE_DEVICES%%,*})); hip-devices",
    ],
)
def test_a_script_may_move_a_mask_or_reckon_with_it(cluster, line):
    output = cluster.in_job(f"aicrun exec -- bash {cluster.write('script', line)}")
    assert seen(output) == cluster.gpus(3, 2)


def test_with_no_masks_the_kernel_alone_confines(cluster):
    output = cluster.in_job("AICRUN_MASKS=none aicrun exec -- sh -c 'hip-devices; env | grep -c VISIBLE || true'")
    assert seen(output) == cluster.gpus(3, 2) and output.endswith("\n0\n")


@unconfined
def test_a_mask_that_reaches_a_neighbours_gpu_is_named(cluster):
    theirs = cluster.gpus(0, 1)[0]
    worker = f"ROCR_VISIBLE_DEVICES={int(theirs[-3:]) - 128} sleep 300"
    cluster.sbatch(f"aicrun exec -- sh -c '{worker}'", "--gres=gpu:2 -w node1").await_output(f"so it sees {theirs}")


def test_a_container_whose_command_sets_cudas_mask_gets_no_hip_mask(cluster):
    run = f"aicrun exec -- docker run --rm {GPU_FLAGS} -e ROCR_VISIBLE_DEVICES rig/busybox"
    output = cluster.in_job(f"{run} env; echo; {run} env CUDA_VISIBLE_DEVICES=1 env")
    assert ["HIP_VISIBLE_DEVICES" in part for part in output.split("\n\n")] == [True, False]


def ranks(cluster, name, options, prefix=""):
    if not (TOOLS.parent / f"{TOOLS.name}-{name}").exists():
        pytest.skip(f"{name} is not installed")
    cluster.write("rank", "#!/bin/sh\nhip-devices >$(hostname)")
    line = f"PATH=$PATH:{TOOLS}-{name}/bin aicrun exec -- {LAUNCHERS[name]} {prefix} ./rank"
    output = cluster.in_job(line, f"-N2 --ntasks-per-node=1 {options}")
    return [seen(cluster.read(node)) for node in ("node1", "node2")], output


@pytest.mark.parametrize("name", LAUNCHERS)
def test_ranks_on_another_node_have_their_gpus(cluster, name):
    found, output = ranks(cluster, name, "--gres=gpu:2")
    assert found == [cluster.gpus(3, 2), cluster.gpus(0, 2)] and "warning" not in output


@unconfined
@pytest.mark.parametrize("name", LAUNCHERS)
def test_unconfined_ranks_get_a_warning_whose_advice_works(cluster, name):
    found, output = ranks(cluster, name, "--gres=gpu:2")
    assert found == [cluster.gpus(3, 2), []] and output.count("warning") == 1 and "`masks`" in output
    found, output = ranks(cluster, name, "--gres=gpu:2", "aicrun exec --")
    assert found == [cluster.gpus(3, 2), cluster.gpus(0, 2)] and "warning" not in output


@anywhere
def test_on_whole_nodes_one_mask_serves_all(cluster, site):
    cluster.sh(f"scancel {cluster.neighbours.pop()[0].id}", "other")
    found, output = ranks(cluster, "mpich", "--gres=gpu:8")
    assert found == [cluster.gpus(0, 8)] * 2 and "warning" not in output


@unconfined
def test_any_other_launcher_is_noticed_on_the_far_node(cluster):
    line = "aicrun exec -- sh -c 'srun -N1 -w node2 sh -c \"export ROCR_VISIBLE_DEVICES=\\$0; sleep 300\" $ROCR_VISIBLE_DEVICES'"
    job = cluster.sbatch(line, "-N2 --gres=gpu:2").await_output("is another node's")
    assert re.search(r"sleep sees no GPU on node2", job.output)


@anywhere
def test_a_step_that_is_bound_to_nothing_has_the_jobs_gpus(cluster, site):
    output = cluster.in_job("aicrun exec -- srun -n2 --gpu-bind=none hip-devices", "-n2 --gres=gpu:2 -w node1")
    assert sorted(seen(output)) == sorted(cluster.gpus(3, 2) * 2)
