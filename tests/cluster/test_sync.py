"""alloc --sync over SSH, with the worktree on a file server. tests/local has what needs neither."""

import pytest

from tests.rig.runner import Runner
from tests.variants import thorough
from tests.waiting import until

BIG = 200 << 20


def mirrored(cluster, runner, flags=""):
    """Returns the start of a script whose steps go to a mirror of `app`."""
    cluster.afterwards("rm -rf /home/other/.cache/aicrun")
    key = runner.sh(f"mkdir -p app; echo old >app/file; aicrun alloc --host head --grace 0 --sync app {flags}").strip()
    return f"export AICRUN_IN={key}; cd app;"


def in_transit(cluster, pattern):
    return list(cluster.path(cluster.state).glob(f"runs/*/sent/{pattern}"))


def release(cluster, runner, within):
    runner.sh(f"{within} aicrun cleanup --run $AICRUN_IN")
    cluster.assert_nothing_left()
    assert not in_transit(cluster, "*")


@pytest.mark.parametrize("transport", ["openssh", thorough("paramiko")])
def test_changes_go_both_ways_through_a_file_server(cluster, transport):
    cluster.keep_state_on_nfs()
    cluster.warm_up()
    runner = Runner(cluster, transport)
    within = mirrored(cluster, runner)
    script = "cat file new; rm file; mkdir out; echo made >out/report; exit 3"
    done = runner.run(f"{within} echo new >new; aicrun step -- sh -ec '{script}'")
    assert (done.returncode, done.stdout) == (3, "old\nnew\n"), done.stderr
    assert runner.sh(f"{within} ls; cat out/report") == "new\nout\nmade\n"
    release(cluster, runner, within)
    assert not cluster.path(f"{cluster.state}/kept").exists()


@pytest.mark.thorough
def test_the_runner_may_remove_what_a_container_has_written_as_root(cluster):
    runner = Runner(cluster)
    within = mirrored(cluster, runner)
    inside = "mkdir -p /w/out/deep; echo made >/w/out/deep/file; (umask 77; mkdir /w/db; touch /w/db/x /w/key)"
    cluster.write("make", f"docker run --rm -v $PWD:/w rig/busybox sh -ec '{inside}'")
    done = runner.run(f"{within} aicrun step ../make && cat out/deep/file")
    assert done.stdout == "made\n" and "db: Permission denied" in done.stderr and "key: Perm" in done.stderr
    done = runner.run(f"{within} rm -r out; aicrun step -- ls")
    assert (done.returncode, done.stdout, done.stderr) == (0, "db\nfile\nkey\n", "")
    release(cluster, runner, within)


@pytest.mark.thorough
@pytest.mark.parametrize("way", ["there", "back"])
@pytest.mark.parametrize("end", ["KILL", "INT", "connection"])
def test_a_transfer_that_is_cut_loses_nothing(cluster, way, end):
    runner = Runner(cluster)
    relay = runner.proxy()
    within, write = mirrored(cluster, runner), f"truncate -s {BIG} big; echo new >file"
    here, there, name = (write, "true", "*-1.runner.*") if way == "there" else ("true", write, "*-3.job")
    step = runner.spawn(f"{within} {here}; exec aicrun step -- sh -ec '{there}'")
    until(lambda: in_transit(cluster, name), explain=lambda: step.stderr)
    if end == "connection":
        relay.signal("USR1")
    else:
        step.signal(end)
    assert step.wait() == {"KILL": 137, "INT": 130, "connection": 0}[end], step.stderr
    until(lambda: not in_transit(cluster, "*-tree-*"), explain=lambda: in_transit(cluster, "*"))
    look = "sh -c 'ls -A; cat file; [ ! -e big ] || stat -c %s big'"
    after = f"big\nfile\nnew\n{BIG}\n"
    assert runner.sh(f"{within} {look}") in ((after,) if end == "connection" else ("file\nold\n", after))
    assert runner.sh(f"{within} aicrun step -- {look}; {look}") == after * 2
    release(cluster, runner, within)


@pytest.mark.thorough
@pytest.mark.parametrize("end", ["KILL", "INT", "connection"])
def test_an_alloc_whose_upload_is_cut_leaves_nothing(cluster, end):
    runner = Runner(cluster)
    relay = runner.proxy()
    alloc = runner.spawn(f"mkdir app; truncate -s {3 * BIG} app/big; exec aicrun alloc --host head --sync app")
    until(lambda: list(cluster.path(cluster.state).glob("worktrees/*/app/big")), explain=lambda: alloc.stderr)
    if end == "connection":
        relay.signal("USR1")
        assert alloc.wait() == 0, alloc.stderr
        within = f"export AICRUN_IN={alloc.stdout.strip()};"
        assert runner.sh(f"{within} aicrun step -- stat -c %s big") == f"{3 * BIG}\n"
        release(cluster, runner, within)
    else:
        alloc.signal(end)
        assert alloc.wait() == {"KILL": 137, "INT": 130}[end]
        cluster.assert_nothing_left()
    assert not in_transit(cluster, "*") and not cluster.path(f"{cluster.state}/kept").exists()
