"""What one host writes to the state directory counts at once on another."""

import pytest

from tests.variants import thorough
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


@pytest.mark.parametrize(
    "script",
    [
        thorough("{run} rig/busybox sh -c 'mkdir /w/out/sub; touch /w/out/sub/f'"),
        thorough(
            "{run} rig/busybox sh -c 'cd /w/out; mkdir -p a/b sticky; touch a/b/f sticky/f; chmod 0 a/b a; chmod 1777 sticky'"
        ),
        thorough(
            "{run} rig/busybox mkdir -m 777 /w/out/a; {run} -u 1234 rig/busybox mkdir -p /w/out/a/b/c; {run} rig/busybox chmod 700 /w/out/a"
        ),
        "{run} rig/busybox mkdir -p /w/out/a/b; chmod 500 out",
    ],
    ids=["plain", "closed-and-sticky", "two-users", "behind-our-own"],
)
def test_what_a_squashed_root_wrote_can_be_removed(cluster, script):
    script = script.format(run="docker run --rm -v $PWD:/w")
    repo, _ = cluster.repository({"test.sh": f"#!/bin/sh -e\nmkdir -m 777 out\n{script}"})
    done = cluster.run(f"aicrun submit --repo {repo} -- ./test.sh")
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    cluster.sh("aicrun cleanup --orphans --older-than 0")
    assert not list(cluster.path(f"{cluster.state}/kept").glob("*"))
    cluster.assert_nothing_left()


@pytest.mark.parametrize("start", ["submit --repo {repo}", thorough("exec --scheduler local --repo {repo}")])
@pytest.mark.cold
def test_a_bind_behind_a_closed_folder_is_explained(cluster, start):
    repo, _ = cluster.repository({"test.sh": "#!/bin/sh\ndocker run --rm -v $PWD:/w rig/busybox true"})
    cluster.sh(f"mkdir -m 700 {cluster.state}")
    bare = cluster.run(f"mkdir {cluster.state}/w; docker run --rm -v {cluster.state}/w:/w rig/busybox true")
    done = cluster.run(f"aicrun {start.format(repo=repo)} -- ./test.sh")
    assert done.returncode == bare.returncode != 0
    assert all(word in done.stderr for word in ("root_squash", f"{cluster.state} is closed", "worktree_dir"))


@pytest.mark.thorough
def test_a_folder_that_the_engine_may_not_make_is_explained(cluster):
    done = cluster.run(f"aicrun submit -- docker run --rm -v {cluster.state}/new:/w rig/busybox true")
    assert done.returncode and "a squashed root may not make it" in done.stderr


@pytest.mark.thorough
def test_a_failure_beside_a_bind_that_works_is_not_blamed_on_it(cluster):
    done = cluster.run(f"aicrun submit -- docker run --rm -v {cluster.state}/runs:/w rig/busybox false")
    assert done.returncode == 1 and "squash" not in done.stderr


@pytest.mark.thorough
def test_nor_on_one_that_the_script_has_removed_since(cluster):
    folder = f"{cluster.state}/private/work"
    script = (
        f"mkdir -p {folder}; chmod 700 {folder}/..; docker create -v {folder}:/w rig/busybox; rmdir {folder}; exit 3"
    )
    done = cluster.run(f"aicrun submit -- sh -c '{script}'")
    assert done.returncode == 3 and "may not make it" not in done.stderr, done.stderr
