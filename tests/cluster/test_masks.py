"""Masks that do not fight the script, judged by AMD's HIP runtime. The differential suite has the usual shapes."""

import re

import pytest

from tests.cluster.test_alloc import alloc
from tests.cluster.test_health import Card
from tests.rig.cluster import GATE, GPU_FLAGS, TOOLS, seen
from tests.variants import thorough, thorough_except

pytestmark = pytest.mark.cluster(distinct="yes")
unconfined = pytest.mark.cluster(constrain="no")
anywhere = pytest.mark.parametrize("site", [thorough("confined"), pytest.param("unconfined", marks=unconfined)])
HIDDEN = "CUDA_VISIBLE_DEVICE${S-S}"  # as a library would set it, where no script shows it
# No driver is behind the stand-in nodes, so only O_PATH opens them.
OPENS_DRIVER = "#!/usr/bin/python3\nimport os, signal\nos.open('/dev/kfd', os.O_PATH)\nsignal.pause()"
KFD_PROCESSES = "/sys/class/kfd/kfd/proc"
PRIVILEGED = f"docker run --privileged --pid host -u 4242:4242 -v $PWD:/w -w /w -v {KFD_PROCESSES}:/kfd rig/busybox"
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


def test_env_prints_the_masks_that_suit_its_script(cluster):
    script = 'eval "$(aicrun env)"; for i in 1 0; do CUDA_VISIBLE_DEVICES=$i hip-devices; done'
    assert seen(cluster.in_job(script)) == cluster.gpus(3, 2)[::-1]


@anywhere
@pytest.mark.parametrize("outer", ["", thorough("aicrun exec --")])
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


@pytest.mark.parametrize("site", [thorough("confined"), pytest.param("unconfined", marks=unconfined)])
def test_a_mask_that_means_none_of_ours_is_overridden_with_a_warning(cluster, site):
    output = cluster.in_job("HIP_VISIBLE_DEVICES=7 aicrun exec -- hip-devices; true")
    assert seen(output) == cluster.gpus(3, 2) and "HIP_VISIBLE_DEVICES=7 is overridden" in output


CONFTEST = """
    import os, subprocess

    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        os.environ["CUDA_VISIBLE_DEVICES"] = worker[2:]
        subprocess.run(f"hip-devices >{worker}", shell=True)
"""


@pytest.mark.thorough
@anywhere
def test_each_worker_of_pytest_has_one_gpu(cluster, site):
    cluster.write("bin/pytest", "#!/run/rig/venv/bin/python\nimport pytest\nraise SystemExit(pytest.main())")
    cluster.write("suite/conftest.py", CONFTEST), cluster.write("suite/test_it.py", "def test_it(): assert True")
    done = cluster.run("""
        export PATH=$PWD/bin:$PATH
        aicrun submit -w node1 --gpus 4 -- pytest -n 4 suite && srun -w node1 --gpus 4 aicrun exec --dry-run -- pytest >line
    """)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stdout + done.stderr
    assert [seen(cluster.read(f"gw{worker}")) for worker in range(4)] == [[gpu] for gpu in cluster.gpus(3, 4)]
    assert re.fullmatch(r"env .* CUDA_VISIBLE_DEVICES=0,1,2,3 .* pytest\n", cluster.read("line"))
    assert "CUDA_VISIBLE_DEVICES, since the command may run Python" in done.stderr


def test_an_overridden_cuda_mask_ends_the_run_once_its_process_opens_the_driver(cluster):
    cluster.write("worker", f"#!/bin/sh\n{GATE}; exec $(cat next)")
    cluster.write("next", cluster.write("opens", OPENS_DRIVER))
    job = cluster.sbatch(f"aicrun exec -- bash -c 'env {HIDDEN}=1 ./worker; true'", "--gres=gpu:2 -w node1")
    assert job.await_output("overrides that").state == "RUNNING"
    cluster.write("go", "")
    assert job.wait() == "FAILED" and "\naicrun: python3 runs with CUDA_VISIBLE_DEVICES=1, but" in job.output
    output = cluster.in_job(f"AICRUN_MASKS=rocr,cuda aicrun exec -- bash -c 'env {HIDDEN}=1 hip-devices'")
    assert 'masks = "rocr,cuda"' in job.output and seen(output) == cluster.gpus(3, 2)[1:]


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
        thorough("env -i PATH=$PATH CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES hip-devices"),
        thorough(
            "export HIP_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES; for v in ROCR_VISIBLE_DEVICES; do unset $v; done; hip-devices"
        ),
        thorough("set -e; echo $((29500 + ${ROCR_VISIBLE_DEVICES%%,*})); hip-devices"),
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


def train(cluster, gpu, file="vram_{}", content="2097152", then="exec sleep 300"):
    """A program that leaves in the stand-in sysfs what the driver would show of it on the GPU with this scheduler id."""
    cluster.sh(f"chmod 777 {KFD_PROCESSES}", "root"), cluster.afterwards(f"rm -rf {KFD_PROCESSES}/*")
    kfd_id = Card(cluster, gpu).kfd_id
    script = f"""
        #!/bin/sh
        cd /kfd 2>/dev/null || cd {KFD_PROCESSES}
        mkdir -p $$/queues/0; echo {content.format(kfd_id)} >$$/{file.format(kfd_id)}; {then}
    """
    cluster.write("train", script)


@unconfined
def test_a_process_on_a_neighbours_gpu_ends_the_run(cluster):
    theirs, submit = cluster.gpus(0, 1)[0], "aicrun submit -w node1 --gpus 1 --retries 1 --"
    export = f"export ROCR_VISIBLE_DEVICES={int(theirs[-3:]) - 128}"
    for line, how in {
        f"{submit} sh -c '{export}; ./train'": {},
        f"{submit} env -i ./train": {"file": "queues/0/gpuid", "content": "{}"},
        f"{submit} sh -c 'srun env -i ./train; true'": {},
        f"{submit} sh -c 'aicrun exec -- env -i ./train; true'": {"then": "sleep 2"},
        f"aicrun submit -w node1 --gpus 1 -- {PRIVILEGED} sh -c 'exec env -i ./train'": {},
    }.items():
        train(cluster, 0, **how)
        done = cluster.run(f"AICRUN_PRIVILEGED=mask timeout 60 {line}")
        assert done.returncode == 125 and f"uses {theirs} on node1, which " in done.stderr, line + done.stderr
        assert done.stderr.count("submitted job") == 1
    assert not any(node["streak"] for node in cluster.json("aicrun nodes --json")["nodes"])
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_so_does_a_privileged_container_of_a_confined_job(cluster):
    theirs = cluster.gpus(0, 1)[0]
    cluster.write("opens", OPENS_DRIVER.replace("kfd", f"dri/{theirs}"))
    train(cluster, 0, then="exec /w/opens")
    container = PRIVILEGED.replace("rig/", "-v /usr:/usr -v /lib:/lib -v /lib64:/lib64 rig/")
    done = cluster.run(f"AICRUN_PRIVILEGED=mask timeout 60 aicrun submit -w node1 --gpus 1 -- {container} ./train")
    assert done.returncode == 125 and f"uses {theirs} on node1" in done.stderr, done.stderr
    cluster.assert_nothing_left()


@unconfined
def test_each_step_gets_its_own_masks_and_one_on_a_neighbours_gpu_fails(cluster):
    within = alloc(cluster)
    cluster.write("masks", "env | grep -o '^[HC].*_VISIBLE_DEVICES'")
    cluster.write("job", "python3 -c ''; . ./masks")
    found = cluster.sh(f"{within} aicrun step job; aicrun step masks")
    assert found.split() == ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"]
    train(cluster, 0)
    done = cluster.run(f"{within} timeout 60 aicrun step -- env -i ./train")
    assert done.returncode == 125 and f"uses {cluster.gpus(0, 1)[0]} on node1" in done.stderr, done.stderr
    cluster.assert_nothing_left()


@unconfined
def test_on_a_plain_host_too(cluster):
    train(cluster, 7)
    for line in ("submit --gpus 1 -- env -i ./train", "exec --gpus 1 -- env -i ./train"):
        done = cluster.run(f"AICRUN_SCHEDULER=local timeout 60 aicrun {line}")
        assert done.returncode == 125 and f"uses {cluster.gpus(7, 1)[0]} on " in done.stderr, done.stderr
    cluster.assert_nothing_left()


@unconfined
def test_a_process_that_only_lists_gpus_or_keeps_within_its_job_goes_on(cluster):
    for line, how in {
        "env -i ./train": {"gpu": 0, "content": "0"},
        "srun -n1 --gpus 1 env -i ./train": {"gpu": 4},
        "./train": {"gpu": 0},  # the test cluster has a PID namespace, so this pid may be a neighbour's
    }.items():
        train(cluster, then="sleep 1", **how)
        cluster.sh(f"aicrun submit -w node1 --gpus 2 -- {line}")


def test_a_container_whose_command_sets_cudas_mask_gets_no_hip_mask(cluster):
    run = f"aicrun exec -- docker run --rm {GPU_FLAGS} -e ROCR_VISIBLE_DEVICES rig/busybox"
    output = cluster.in_job(f"{run} env; echo; {run} env CUDA_VISIBLE_DEVICES=1 env")
    assert ["HIP_VISIBLE_DEVICES" in part for part in output.split("\n\n")] == [True, False]


def ranks(cluster, name, options, prefix="", ends="COMPLETED"):
    if not (TOOLS.parent / f"{TOOLS.name}-{name}").exists():
        pytest.skip(f"{name} is not installed")
    cluster.write("rank", "#!/bin/sh\nhip-devices >$(hostname)")
    line = f"PATH=$PATH:{TOOLS}-{name}/bin aicrun exec -- {LAUNCHERS[name]} {prefix} ./rank"
    job = cluster.sbatch(line, f"-N2 --ntasks-per-node=1 {options}")
    assert job.wait() == ends, job.output
    return [seen(cluster.read(node)) for node in ("node1", "node2")], job.output


@pytest.mark.parametrize("name", thorough_except(LAUNCHERS, "mpich"))
def test_ranks_on_another_node_have_their_gpus(cluster, name):
    found, output = ranks(cluster, name, "--gres=gpu:2")
    assert found == [cluster.gpus(3, 2), cluster.gpus(0, 2)] and "warning" not in output


@pytest.mark.thorough
@unconfined
@pytest.mark.parametrize("name", thorough_except(LAUNCHERS, "openmpi"))
def test_unconfined_ranks_are_refused_with_advice_that_works(cluster, name):
    _, output = ranks(cluster, name, "--gres=gpu:2", ends="FAILED")
    assert "copies ROCR_VISIBLE_DEVICES to other nodes" in output and not cluster.path("node2").exists()
    found, output = ranks(cluster, name, "--gres=gpu:2", "aicrun exec --")
    assert found == [cluster.gpus(3, 2), cluster.gpus(0, 2)] and "warning" not in output


@pytest.mark.thorough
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


@unconfined
def test_a_mask_may_be_copied_within_its_node_and_no_script_can_hide_the_refusal(cluster):
    script = "srun -N1 -n1 -w $0 env ROCR_VISIBLE_DEVICES=$ROCR_VISIBLE_DEVICES hip-devices 2>/dev/null; true"
    lines = f"for node in node1 node2; do aicrun exec -- sh -c '{script}' $node || echo $node: $?; done"
    output = cluster.in_job(lines, "-N2 --gres=gpu:2")
    assert seen(output) == cluster.gpus(3, 2) and "to other nodes" in output and output.endswith("node2: 125\n")
