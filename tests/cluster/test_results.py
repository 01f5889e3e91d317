"""Results and worktrees on a cluster: other users, other hosts, containers, and disks that are too small."""

import re

import pytest

from tests.rig.runner import Runner
from tests.variants import thorough

CI = "GITHUB_RUN_ID=7 GITHUB_REPOSITORY=a/b"


def kept(text):
    return re.search(r"is kept for 7d in (\S+)", text)[1]


def test_a_jobs_log_and_what_its_container_wrote_are_kept_as_the_users(cluster):
    job = "#!/bin/sh\n#SBATCH -o train.log\necho trained; docker run --rm -v $PWD:/w rig/busybox mkdir -m 700 /w/out"
    repo, _ = cluster.repository({"j": job})
    done = cluster.run(f"aicrun run --repo {repo} -- sbatch j")
    assert done.returncode == 0, done.stderr
    assert cluster.sh(f"cd {kept(done.stderr)}; cat train.log; stat -c %U out") == "trained\nci\n"
    cluster.assert_nothing_left()


def test_an_edit_that_the_head_node_has_not_seen_yet_is_kept(cluster):
    cluster.keep_state_on_nfs()
    repo, _ = cluster.repository({"file": "one\n"})
    assert "is kept" not in cluster.run(f"aicrun submit --repo {repo} -- git status").stderr
    done = cluster.run(f"aicrun submit --repo {repo} -- sh -c 'echo two >file'")
    assert cluster.sh(f"cat {kept(done.stderr)}/file") == "two\n"


def test_a_tree_whose_files_do_not_fit_in_the_state_directory_stays_in_ci_too(cluster):
    cluster.mount("state")
    cluster.write("app/train", "#!/bin/sh\nhead -c 20M /dev/zero >model")
    done = cluster.run(f"{CI} aicrun submit --send app --collect model -- ./train")
    assert done.returncode == 75 and "no room" in done.stderr, done.stderr
    place = re.search(r"Copy them from [^:]+:(\S+)", done.stderr)[1]
    assert cluster.sh(f"stat -c %s {place}/model") == f"{20 << 20}\n"


def test_what_cannot_be_read_or_saved_fails_a_run_over_ssh(cluster):
    runner = Runner(cluster, "openssh")
    cluster.sh("mkdir -m 500 closed")
    script = f"cd {cluster.cwd}; echo result | tee report >secret; chmod 0 secret; echo result"
    work = f"--collect '{cluster.cwd.rpartition('/')[2]}/{{}}' --collect-to closed -- sh -c '{script}'"
    unsaved = runner.run(f"aicrun submit --host head {work.format('report')} >/dev/full")
    assert unsaved.returncode == 75 and "/dev/full: No space" in unsaved.stderr, unsaved.stderr
    runner.sh(re.search("To fetch them: (.*)", unsaved.stderr)[1])
    assert cluster.sh("cat DIR/*/report") == "result\n"
    unread = runner.run(f"aicrun submit --host head {work.format('secret')}")
    assert unread.returncode == 75 and "secret: Permission denied" in unread.stderr, unread.stderr


@pytest.mark.parametrize(
    "line",
    [
        "aicrun submit --export=NONE --send app -- sh -ec './look; srun ./look'",
        thorough("aicrun run --send app -- sbatch --export=NONE --wait look"),
        thorough(
            "key=$(aicrun alloc --send app); aicrun step --in $key -- ./look; code=$?; aicrun cleanup --run $key; exit $code"
        ),
    ],
    ids=["job and task", "job of a run", "step"],
)
def test_neither_a_repository_above_nor_a_colleague_gets_at_a_private_tree(cluster, line):
    cluster.repository({"notes": ""}, name=".")
    cluster.write("app/look", "#!/bin/sh\n! git rev-parse && ! sudo -u other ls $PWD")
    done = cluster.run(f"chmod 700 app; {line}")
    assert done.returncode == 0, done.stdout + done.stderr
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_a_tree_from_behind_a_closed_folder_is_closed_until_a_squashed_engine_must_bind_it(cluster):
    cluster.write("own/app/file", "bound\n")
    script = "stat -c %a ..; docker run --rm -v $PWD:/w rig/busybox cat /w/file; stat -c %a .. ../.."
    line = f"aicrun submit --send own/app -- sh -ec '{script}'"
    assert cluster.sh(f"chmod 700 own; {line}").split()[:3] == ["700", "bound", "700"]
    cluster.keep_state_on_nfs()
    for setting in ("", f"AICRUN_WORKTREE_DIR={cluster.state}/trees"):
        assert cluster.sh(f"{setting} {line}").split() == ["700", "bound", "711", "711"]
    assert cluster.sh("aicrun submit --send own/app --in-image rig/busybox -- cat file") == "bound\n"


@pytest.mark.thorough
def test_a_log_that_does_not_fit_in_the_state_directory_fails_the_run_and_stays(cluster):
    cluster.mount("state", "size=12m")
    cluster.write("app/train", "#!/bin/sh\nseq 3000000")
    done = cluster.run(f"{CI} AICRUN_WORKTREE_DIR=$PWD/trees aicrun submit --send app -o train.log -- ./train")
    assert done.returncode == 75 and "could not all be copied" in done.stderr, done.stderr
    assert cluster.sh(f"tail -1 {kept(done.stderr)}/train.log") == "3000000\n"
