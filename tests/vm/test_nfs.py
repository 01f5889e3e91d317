"""Verdicts, logs and cancels through the kernel's NFS, with its default options."""

import pytest

from tests.rig import topologies
from tests.rig.cluster import GPU_FLAGS, STUBBORN, seen
from tests.waiting import until

on_both_versions = pytest.mark.parametrize("site", ["vers=4.2", "vers=3"], indirect=True)
FIRST_GPUS = topologies.render_nodes("shuffled", "pci")


@on_both_versions
def test_the_caches_are_real(site):
    site.sh("! test -e new")
    site.sh("touch new", "ci@node1")
    site.sh("! test -e new")


@on_both_versions
@pytest.mark.parametrize("queued", [0, 30, 90])
def test_exit_codes_are_true_however_long_the_job_has_queued(site, queued):
    counter = f"/sys/class/drm/{FIRST_GPUS[0]}/device/ras/umc_err_count"
    site.afterwards(f"printf 'ue: 0\\nce: 0\\n' >{counter}", "root@node1")
    site.sh(f"printf 'ue: 3\\nce: 0\\n' >{counter}", "root@node1")
    submit = f"aicrun submit --begin=now+{queued}"
    lines = [f"{submit} -- echo hello", f"{submit} -- sh -c 'exit 3'", f"{submit} --gpus 1 -- true"]
    runs = [site.spawn(line) for line in lines]
    assert [run.wait() for run in runs] == [0, 3, 75], [run.output for run in runs]
    assert runs[0].out.read_text() == "hello\n" and "ECC" in runs[2].output


@pytest.mark.parametrize("site", ["vers=3,nocto"], indirect=True)
def test_the_exit_code_is_true_even_where_opening_refreshes_nothing(site):
    done = site.run("aicrun submit -- sh -c 'echo last words; exit 3'")
    assert (done.returncode, done.stdout) == (3, "last words\n"), done.stderr


@on_both_versions
def test_scancel_leaves_nothing(site):
    repo = site.repository(f"docker run {GPU_FLAGS} rig/busybox {STUBBORN}")
    run = site.spawn(f"aicrun submit --gpus 1 --repo {repo} -- ./test.sh")
    run.await_output("started\n")
    site.sh(f"scancel {site.jobs()[0]}")
    assert run.wait() == 143, run.output
    site.assert_nothing_left()


@on_both_versions
def test_cleanup_on_the_head_node_reaches_an_exec_on_the_node(site):
    run = site.spawn("srun aicrun exec -- sh -c 'echo run $AICRUN_RUN; sleep 900'")
    key = run.await_output(r"run (\S+)\n")[1]
    site.sh(f"aicrun cleanup --run {key}")
    assert run.wait() == 143


@on_both_versions
def test_a_tree_with_the_files_of_a_squashed_root_is_kept_and_then_removed(site):
    write = "mkdir /w/out/sub; touch /w/out/sub/f; chmod 700 /w/out/sub"
    repo = site.repository(f"mkdir -m 777 out; docker run --rm -v $PWD:/w rig/busybox sh -c '{write}'; ls -ln out")
    done = site.run(f"aicrun submit --repo {repo} -- ./test.sh")
    assert done.returncode == 0 and "65534" in done.stdout and "warning" not in done.stderr, done.stderr
    site.assert_nothing_left()
    assert site.sh("ls state/kept/*/repo/out/sub; aicrun cleanup --orphans --older-than 0").startswith("f\n")
    assert site.sh("ls -A state/kept") == ""


def test_a_private_tree_can_be_bound_and_is_kept_only_if_the_node_has_changed_it(site):
    site.sh("mkdir -p own/app; echo sent >own/app/file; chmod 700 own")
    bound = site.run("aicrun submit --send own/app -- sh -c 'docker run --rm -v $PWD:/w rig/busybox cat /w/file'")
    assert bound.returncode == 0 and bound.stdout.endswith("sent\n") and "is kept" not in bound.stderr, bound.stderr
    changed = site.run("aicrun submit --send own/app -- sh -c 'echo made >file'")
    assert "is kept" in changed.stderr and site.sh("cat state/kept/*/app/file") == "made\n", changed.stderr
    site.assert_nothing_left()


def test_a_bind_behind_a_closed_folder_is_explained(site):
    repo = site.repository("docker run --rm -v $PWD:/w rig/busybox true")
    done = site.run(f"chmod 700 .; aicrun submit --repo {repo} -- ./test.sh")
    assert done.returncode == 126 and "root_squash" in done.stderr and "worktree_dir" in done.stderr, done.stderr
    site.assert_nothing_left()


def test_a_container_sees_only_its_jobs_gpus_under_cgroup_v2(site):
    site.sh("sbatch --gpus 3 -o /dev/null --wrap 'sleep 900'")
    until(lambda: "RUNNING" in site.sh("squeue -ho %T"))
    listed = site.sh(f"aicrun submit --gpus 2 -- sh -c 'hsa-agents; docker run --rm {GPU_FLAGS} rig/rocm hsa-agents'")
    assert seen(listed) == sorted(FIRST_GPUS[3:5]) * 2


def test_the_first_call_from_a_runner_ships_aicrun(site):
    run = site.from_runner("submit", "--", "sh", "-c", "echo hello; exit 3")
    assert (run.wait(), run.out.read_text()) == (3, "hello\n"), run.output
    assert len(site.sh("ls state/code").split()) == 1
