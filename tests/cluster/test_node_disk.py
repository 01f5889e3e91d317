"""What lies on a node's disk: scratch folders, the home in an image, and caches. And their defaults."""

import re

import pytest

from tests.rig.cluster import GATE, TOOLS
from tests.rig.runner import GITHUB, assignments
from tests.variants import thorough
from tests.waiting import until

BASE = "/var/tmp/aicrun-4242"
HERE = "aicrun exec --scheduler local --gpus 0"
KEPT = r"to its home is kept for 7d in (\S+?),?\s"


def run_folders(cluster):
    return cluster.sh(f"ls {BASE} | grep ^run- || true").split()


@pytest.mark.parametrize("runtime", ["docker", thorough("podman"), thorough("apptainer")])
def test_the_home_takes_any_mount_and_its_results_are_kept_while_a_cache_lasts(cluster, runtime):
    if runtime == "apptainer" and not (TOOLS / "bin/apptainer").exists():
        pytest.skip("apptainer is not installed")
    start, image = "", "rig/busybox"
    if runtime != "docker":
        left_out = "docker" if runtime == "podman" else "docker podman"
        cluster.sh(f"docker save -o image.tar {image}; mkdir tools; ln -sf /usr/*bin/* /run/rig/bin/* tools")
        cluster.sh(f"cd tools; rm {left_out}")
        start, image = "PATH=$PWD/tools ", "image.tar"
    cluster.write("models/weights", "weights\n")
    cluster.write("aicrun.toml", 'caches = ["pip"]\nmounts = ["models/weights:~/conf/file:ro"]', 0o644)
    line = f"{start}{HERE} --scratch --in-image {image} --mount 'models:~/.cache/huggingface/hub' -- sh -ec"
    first = "cd; mkdir .cache/torch .cache/huggingface/x; cat conf/file; echo wheel >.cache/pip/a; touch .history"
    done = cluster.run(f"{line} '{first}; echo $HOME; mktemp'")
    assert re.fullmatch(rf"weights\n/aicrun/home\n{BASE}/run-\w+/scratch/tmp/\S+\n", done.stdout), done.stderr
    assert "kept" not in done.stderr
    done = cluster.run(f"{line} 'cd; cat .cache/pip/a; touch .cache/big; mkdir out; echo w >out/model.ckpt; exit 3'")
    assert (done.returncode, done.stdout) == (3, "wheel\n"), done.stderr
    kept = re.search(KEPT, done.stderr)[1]
    assert cluster.sh(f"cd {kept}; ls -A; cat out/model.ckpt") == "conf\nout\nw\n"
    assert run_folders(cluster) == [] and cluster.read("models/weights") == "weights\n"
    removed = cluster.sh("aicrun cleanup --orphans --older-than 0")
    assert "removed the cache pip" in removed and "removed the kept" in removed and cluster.run(f"ls {kept}").returncode


@pytest.mark.also_on_nfs
def test_after_a_job_is_killed_its_scratch_goes_with_roots_files_and_its_home_is_kept(cluster):
    cluster.write(
        "job",
        """
        docker run --rm -v $AICRUN_SCRATCH:/s rig/busybox sh -c 'mkdir -m 700 /s/roots; touch /s/roots/file'
        unset AICRUN_ARTIFACTS
        exec aicrun exec --in-image rig/busybox -- sh -c 'echo w >~/model.ckpt; sleep 1; echo started; sleep 300'
        """,
    )
    run = cluster.spawn("exec aicrun submit -w node1 -- sh job")
    run.await_output("started")
    assert len(run_folders(cluster)) == 2
    cluster.kill_at_once(r" _job | exec --in-image")
    assert run.wait() and re.search(r"job \d+ removes what job \d+ has left on node1", run.stderr), run.stderr
    assert run_folders(cluster) == [] and cluster.sh(f"cat {re.search(KEPT, run.stderr)[1]}/model.ckpt") == "w\n"
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_the_home_does_not_count_against_the_jobs_memory_and_in_ci_nothing_is_kept(cluster):
    work = "mkdir ~/.cache; head -c 200000000 /dev/zero >~/.cache/big; echo w >~/model.ckpt"
    done = cluster.run(f"{assignments(GITHUB)} aicrun submit --mem 100M --in-image rig/busybox -- sh -ec '{work}'")
    assert done.returncode == 0 and "kept" not in done.stderr and run_folders(cluster) == [], done.stderr


@pytest.mark.thorough
def test_a_home_that_does_not_fit_in_the_state_directory_stays_on_the_node(cluster):
    cluster.mount("small", "size=1m")
    work = "head -c 2000000 /dev/zero >~/model.ckpt"
    done = cluster.run(f"AICRUN_WORKTREE_DIR=small aicrun submit -w node1 --in-image rig/busybox -- sh -c '{work}'")
    assert done.returncode == 0 and "No space left" in done.stderr and "on node1 only" in done.stderr, done.stderr
    kept = re.search(KEPT, done.stderr)[1]
    assert cluster.sh(f"{HERE} -- true; wc -c <{kept}/model.ckpt; find small -type f") == "2000000\n"
    assert "removed the kept home" in cluster.sh("aicrun cleanup --orphans --older-than 0")


@pytest.mark.thorough
def test_steps_and_tasks_share_the_scratch_of_their_job(cluster):
    cluster.write(
        "job", "#!/bin/sh\n#SBATCH -N2\necho a >$AICRUN_SCRATCH/a; srun sh -c 'cat $AICRUN_SCRATCH/a; ls -d $TMPDIR'"
    )
    done = cluster.run("aicrun submit --scratch -- job")
    lines = sorted(done.stdout.split())
    assert lines == [lines[0]] * 2 + ["a"] * 2 and lines[0].endswith("/scratch/tmp") and "error" not in done.stderr
    for image in ("", "--in-image rig/busybox"):
        step = f"aicrun step --in {(key := cluster.sh(f'aicrun alloc --scratch {image}').strip())} -- sh -c"
        assert cluster.sh(f"{step} 'echo b >$TMPDIR/b'; {step} 'cat $AICRUN_SCRATCH/tmp/b'") == "b\n"
        cluster.sh(f"aicrun cleanup --run {key}")
    cluster.assert_nothing_left()
    assert run_folders(cluster) == []


@pytest.mark.thorough
def test_the_scratch_of_a_container_that_is_left_to_its_job_stays_as_long(cluster):
    cluster.write(
        "start", "echo a >$AICRUN_SCRATCH/a; docker run -d --name kept -v $AICRUN_SCRATCH:/s rig/busybox sleep 300"
    )
    output = cluster.in_job(
        "srun aicrun exec --keep-containers -- sh start >/dev/null; srun aicrun exec -- true; docker exec kept cat /s/a"
    )
    assert output == "a\n"
    cluster.sh(f"{HERE} -- true")
    assert run_folders(cluster) == []


def test_a_cache_serves_root_and_the_user_in_turn_and_ages_only_when_unused(cluster):
    line = f"{HERE} --in-image rig/busybox --cache c:/c"
    assert cluster.sh(f"{line} --as-root -- sh -c 'stat -c %u /c; mkdir /c/roots'") == "0\n"
    user = cluster.spawn(f"exec {line} -- sh -ec 'touch /c/roots/file; echo started; {GATE}; ls /c/roots'")
    user.await_output("started")
    ageing = f"AICRUN_KEEP_CACHES=0.001 {HERE} -- true 2>&1"
    assert cluster.sh(ageing) == ""
    cluster.write("go", "")
    assert user.wait() == 0 and user.stdout == "started\nfile\n"
    assert "removed the cache c," in cluster.sh(ageing)
    until(lambda: cluster.sh(f"ls -A {BASE}/caches") == "")


@pytest.mark.thorough
def test_a_cache_outlasts_a_job_whose_temporary_folders_are_its_own(cluster):
    private = "for d in /var/tmp /tmp; do mount -t tmpfs none $d; done"
    user = f"setpriv --reuid ci --regid ci --init-groups env HOME=/home/ci AICRUN_STATE_DIR={cluster.state}"
    take = "from aicrun.runs import node_disk; from aicrun import settings"
    cluster.write("where.py", f"{take}\nprint(next(node_disk.best_first(settings.load(), lasting=True))[0])")
    where = f"{user} /run/rig/venv/bin/python where.py"
    found = cluster.sh(f"{where}; unshare --mount sh -c '{private}; {where}'", "root").split()
    assert found == [BASE, f"{cluster.state}/aicrun-4242"]


def test_defaults_of_both_machines_give_way_to_a_scripts_lines_and_to_the_command_line(cluster):
    cluster.afterwards("rm -r /home/ci/.config/aicrun")
    cluster.write("/home/ci/.config/aicrun/aicrun.toml", 'sbatch_options = "-w node2 -c 3 --gpus 3"', 0o644)
    cluster.write("runner.toml", 'sbatch_options = ["-c 2", "-J default", "--export=ALL,WORD=hush-hush"]', 0o644)
    script = cluster.write(
        "job",
        "#!/bin/sh\n#SBATCH --gres=gpu:1 -J script\n"
        "echo $SLURMD_NODENAME $SLURM_CPUS_PER_TASK $AICRUN_GPU_COUNT $SLURM_JOB_NAME",
    )
    line = f"AICRUN_CONFIG=runner.toml AICRUN_STATE_DIR={cluster.state} aicrun submit --host head -J typed -- {script}"
    cluster.afterwards("rm -f /home/ci/slurm-*.out")
    assert cluster.sh(line, "other") == "node2 2 1 typed\n"
    assert cluster.run(f"grep -r hush-hush {cluster.state}").stdout == ""
