"""What one host writes to the state directory counts at once on another."""

import pytest

from tests.waiting import until


@pytest.fixture(autouse=True)
def on_nfs(cluster):
    cluster.keep_state_on_nfs()


def test_the_mount_hides_what_nfs_would(cluster):
    folder = cluster.state
    cluster.sh(f"mkdir {folder}; ! test -e {folder}/new")
    writer = cluster.spawn(f"exec >>{folder}/new; echo held; echo written >&2; exec sleep 300", "ci@login2")
    writer.await_output("written")
    assert cluster.run(f"stat {folder}; test -e {folder}/new").returncode == 1
    cluster.sh(f"ls {folder}; test -e {folder}/new")


def test_a_job_that_has_queued_shows_its_log_as_it_runs_and_gets_its_verdict(cluster):
    run = cluster.spawn("exec aicrun submit --hold -- sh -c 'echo first; until [ -e go ]; do sleep 0.05; done; exit 3'")
    run.await_output("is waiting")
    cluster.sh(f"scontrol release {run.job}")
    until(lambda: run.stdout == "first\n", timeout=30)  # half of what the mount remembers
    cluster.write("go", "")
    assert run.wait() == 3


def test_a_broken_gpu_is_75(cluster):
    cluster.change("/sys/class/drm/renderD130/device/ras/umc_err_count", "ue: 3\nce: 0")
    assert cluster.run("aicrun submit --gpus 1 -w node1 -- true").returncode == 75


def test_cleanup_reaches_an_exec_on_another_host(cluster):
    job = cluster.sbatch("aicrun exec -- sh -c 'echo run $AICRUN_RUN; sleep 300'; echo exit $?")
    key = job.await_output("run ").output.split()[1]
    cluster.sh(f"aicrun cleanup --run {key}")
    assert job.wait() == "COMPLETED" and "exit 143" in job.output


def test_results_are_collected_though_the_head_node_had_missed_them(cluster):
    work = f"sh -c 'mkdir out; echo made; until [ -e {cluster.cwd}/go ]; do sleep 0.05; done; echo 1 >out/result'"
    cluster.sh(f"mkdir -p {cluster.state}/cwd")
    run = cluster.spawn(
        f"cd {cluster.state}/cwd; exec aicrun submit --collect out/result --collect-to {cluster.cwd}/got -- {work}"
    )
    run.await_output("made\n")
    cluster.sh(f"ls {cluster.state}/cwd; ! test -e {cluster.state}/cwd/out/result")
    cluster.write("go", "")
    assert run.wait() == 0 and cluster.read("got/out/result") == "1\n"
