"""A cancel or a time limit takes effect while an engine, a controller or a file system hangs, and the wait is named.

How soon it does is a benchmark's to show. Here the hang lasts until the run has ended.
"""

import pytest

from tests import leases
from tests.rig.cluster import EXEC_AND_WATCHDOG, GATE
from tests.rig.runner import Runner
from tests.variants import thorough
from tests.waiting import until

WORK = "sh -c 'echo started; exec sleep 301'"
EXEC = "exec --scheduler local"
# The limit must leave a busy machine time to start the container and the hang.
endings = pytest.mark.parametrize(
    ("flags", "code"), [thorough("--timeout 15", 124), ("", 143)], ids=["timeout", "signal"]
)


def end(run, flags):
    if not flags:
        run.signal("TERM")
    until(lambda: run.process.poll() is not None, timeout=50, explain=lambda: run.stderr)
    return run.process.returncode


@pytest.mark.thorough
@endings
def test_an_engine_that_hangs_from_the_start(cluster, flags, code):
    cluster.freeze("dockerd")
    run = cluster.spawn(f"exec aicrun {EXEC} --grace 1 {flags} -- docker run rig/busybox true")
    run.await_output("waiting for docker")
    assert end(run, flags) == code
    cluster.thaw("dockerd")
    cluster.assert_nothing_left()


@endings
@pytest.mark.parametrize("verb", [thorough(EXEC), "submit"])
def test_an_engine_that_hangs_under_a_container(cluster, verb, flags, code):
    run = cluster.spawn(f"exec aicrun {verb} --grace 1 {flags} -- docker run rig/busybox {WORK}")
    run.await_output("started\n")
    cluster.freeze("dockerd")
    assert end(run, flags) == code
    cluster.thaw("dockerd")
    cluster.assert_nothing_left(orphaned=True)


@pytest.mark.thorough
def test_a_hung_engine_does_not_hold_up_a_command_that_needs_none(cluster):
    run = cluster.spawn(f"AICRUN_GUARD=false exec aicrun {EXEC} --gpus 1 -- docker run rig/busybox {WORK}")
    run.await_output("started\n")
    cluster.kill_at_once(EXEC_AND_WATCHDOG)
    cluster.freeze("dockerd")
    done = cluster.run(f"aicrun {EXEC} --gpus 0 -- echo hello", timeout=50)
    assert (done.returncode, done.stdout) == (0, "hello\n") and "must wait: docker does not answer" in done.stderr


@endings
@pytest.mark.parametrize(
    "line", [thorough("submit {} -- "), "run {} -- sh -c 'sbatch --hold --wrap true; exec \"$@\"' sh "]
)
def test_a_controller_that_hangs(cluster, line, flags, code):
    for name in ("scontrol", "scancel", "squeue"):
        hanging = cluster.wrap(name, f"while [ -e {cluster.cwd}/hang ]; do sleep 0.1; done")
    run = cluster.spawn(f"{hanging} exec aicrun {line.format(f'--grace 1 {flags}')}{WORK}")
    run.await_output("started\n")
    cluster.write("hang", "")
    assert end(run, flags) == code and "waiting for s" in run.stderr and not cluster.processes("^sleep 301")
    cluster.path("hang").unlink()
    cluster.assert_nothing_left()


@pytest.mark.thorough
@endings
def test_a_real_controller_that_is_stopped_before_the_submission(cluster, flags, code):
    cluster.freeze("slurmctld")
    run = cluster.spawn(f"exec aicrun submit --grace 1 {flags} -- touch ran")
    run.await_output("waiting for sbatch")
    assert end(run, flags) == code
    cluster.thaw("slurmctld")
    cluster.assert_nothing_left()
    assert not cluster.path("ran").exists()


@endings
@pytest.mark.parametrize("verb", [thorough(EXEC), thorough("submit"), thorough("run"), "submit --host head"])
def test_a_file_system_that_hangs(cluster, verb, flags, code):
    cluster.state = f"/home/shared/{cluster.cwd.rpartition('/')[2]}"
    caller = Runner(cluster) if "--host" in verb else cluster
    run = caller.spawn(f"exec aicrun {verb} --grace 1 {flags} -- docker run rig/busybox {WORK}")
    run.await_output("started\n")
    cluster.freeze("bindfs")
    if not flags:
        run.signal("TERM")
    run.await_output("(?s)waiting for a file system.*A file system hangs")
    until(
        lambda: not cluster.processes("^sleep 301", "root"), explain=lambda: (cluster.processes(), cluster.containers())
    )
    cluster.thaw("bindfs")  # unlike NFS, FUSE keeps even a process that is exiting, if it has a file open
    assert run.wait() == code
    cluster.assert_nothing_left()


def test_a_file_system_that_comes_back_has_harmed_nothing(cluster):
    cluster.state = f"/home/shared/{cluster.cwd.rpartition('/')[2]}"
    run = cluster.spawn(f"exec aicrun submit --timeout 300 -- sh -c 'echo started; {GATE}; exit 3'")
    run.await_output("started\n")
    cluster.freeze("bindfs")
    run.await_output("waiting for a file system")
    cluster.write("go", ""), cluster.thaw("bindfs")
    assert run.wait() == 3


@pytest.mark.thorough
def test_a_file_system_that_hangs_before_exec_has_a_record(cluster):
    cluster.state = f"/home/shared/{cluster.cwd.rpartition('/')[2]}"
    cluster.freeze("bindfs")
    limited, signalled = (
        cluster.spawn(f"exec aicrun {EXEC} --grace 1 {flags} -- true") for flags in ("--timeout 1", "")
    )
    signalled.await_output("waiting for a file system")
    assert (end(signalled, ""), end(limited, "--timeout")) == (143, 124)


@pytest.mark.thorough
def test_a_stall_as_the_job_starts_puts_no_note_in_its_log(cluster):
    cluster.write("stall", leases.HOLDER)
    run = cluster.spawn("exec aicrun submit --hold -- echo ran")
    job = run.job
    stall = cluster.spawn(f"exec python3 stall state/runs/{run.key}/plan.json 6")
    stall.await_output("held")
    cluster.sh(f"scontrol release {job}")
    assert (run.wait(), stall.wait(), run.stdout) == (0, 0, "ran\n")
    assert "file system" not in run.stderr


@pytest.mark.thorough
def test_a_pager_that_keeps_the_verdict_waiting_is_no_hang(cluster):
    line = "aicrun submit --timeout 5 --grace 0 -- sh -c 'yes | head -c 70000; exit 3'"
    # It has to sit there for longer than a file system would be given.
    done = cluster.run(f"set -o pipefail; {line} 2>&1 | {{ sleep 15; tail -n 4; }}")
    assert done.returncode == 3 and "file system" not in done.stdout
