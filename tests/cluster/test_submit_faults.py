"""The verdict stays true when the scheduler, the file server or aicrun's own session misbehaves."""

import pytest

from tests.variants import thorough
from tests.waiting import until

GATED = "sh -c 'echo ran >>runs; echo started; until [ -e go ]; do sleep 0.05; done; echo done; exit $0'"


def test_a_lost_sbatch_reply_runs_the_job_once(cluster):
    lossy = cluster.wrap(
        "sbatch", '$real "$@" >/dev/null; echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1'
    )
    cluster.write("go", "")
    done = cluster.run(f"{lossy} aicrun submit -- {GATED} 0")
    assert (done.returncode, done.stdout, cluster.read("runs")) == (0, "started\ndone\n", "ran\n")


def test_a_request_that_never_arrived_is_75(cluster):
    lossy = cluster.wrap("sbatch", 'echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1')
    done = cluster.run(f"{lossy} aicrun submit -- true")
    assert done.returncode == 75 and "never reached the scheduler" in done.stderr


@pytest.mark.parametrize(
    "fault", ["exit 0", "echo 'Unable to contact slurm controller' >&2; exit 1"], ids=["says-nothing", "fails"]
)
def test_a_controller_that_does_not_answer_means_unknown(cluster, fault):
    flaky = cluster.wrap("scontrol", f"[ -e down ] && {{ {fault}; }}")
    run = cluster.spawn(f"{flaky} exec aicrun submit -- {GATED} 0")
    run.await_output("started\n")
    cluster.write("down", ""), cluster.write("go", "")
    run.await_output("does not answer")
    assert run.process.poll() is None
    cluster.path("down").unlink()
    assert run.wait() == 0


def test_a_controller_that_never_comes_back_is_75(cluster):
    flaky = cluster.wrap("scontrol", "[ -e runs ] && exit 1")
    cluster.write("go", "")
    done = cluster.run(f"{flaky} AICRUN_CONTROLLER_TIMEOUT=1 aicrun submit -- {GATED} 0")
    assert done.returncode == 75 and "gave no answer" in done.stderr


@pytest.mark.thorough
def test_a_real_controller_restart_loses_nothing(cluster):
    run = cluster.spawn(f"exec aicrun submit -- {GATED} 5")
    run.await_output("started\n")
    cluster.stop_controller()
    down = cluster.run("aicrun submit -- true")
    assert down.returncode == 75 and "cannot be reached" in down.stderr
    cluster.write("go", "")
    run.await_output("done\n")
    cluster.start_controller()
    assert run.wait() == 5


@pytest.mark.parametrize(("exits", "accounting", "code"), [thorough(3, False, 3), (0, False, 75), (0, True, 0)])
def test_a_purged_job_passes_only_if_accounting_confirms_it(cluster, exits, accounting, code):
    purging = cluster.wrap(
        "scontrol", "[ -e runs ] && { echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1; }"
    )
    if accounting:  # the test cluster has no slurmdbd, so sacct is answered from squeue
        cluster.wrap(
            "sacct",
            "squeue -h -t all -j $3 -o '%A|%u|%T|%N|%V|%k' | sed s/COMPLETING/COMPLETED/\\;s/RUNNING/COMPLETED/; exit",
        )
    done = cluster.run(f"{purging} aicrun submit -- sh -c 'touch runs; exit {exits}'")
    assert done.returncode == code, done.stderr


@pytest.mark.parametrize(
    ("state", "code"),
    [("OUT_OF_MEMORY", 137), thorough("FAILED", 75), thorough("BOOT_FAIL", 75), thorough("DEADLINE", 124)],
)
def test_the_schedulers_failure_beats_a_command_that_exited_0(cluster, state, code):
    lying = cluster.wrap("scontrol", f'$real "$@" | sed s/JobState=COMPLETED/JobState={state}/; exit')
    done = cluster.run(f"{lying} aicrun submit -- true")
    assert done.returncode == code and state in done.stderr


def test_a_failed_command_beats_a_scheduler_that_says_completed(cluster):
    lying = cluster.wrap(
        "scontrol", '$real "$@" | sed "s/JobState=FAILED/JobState=COMPLETED/; s/ExitCode=6:0/ExitCode=0:0/"; exit'
    )
    assert cluster.run(f"{lying} aicrun submit -- sh -c 'exit 6'").returncode == 6


def test_a_log_that_appears_late_is_waited_for(cluster):
    hide = "echo the log; until [ -s late.log ]; do sleep 0.05; done"
    run = cluster.spawn(f"exec aicrun submit -o late.log -- sh -c 'until [ -e go ]; do sleep 0.05; done; {hide}'")
    run.await_output("runs on")
    session = list(cluster.processes("_session"))
    cluster.kill("STOP", *session)
    cluster.write("go", "")
    until(lambda: not cluster.jobs())
    cluster.path("late.log").rename(cluster.path("hidden"))
    cluster.kill("CONT", *session)
    until(lambda: cluster.path(f"{cluster.state}/runs/{run.key}/verdict.json").exists())
    cluster.path("hidden").rename(cluster.path("late.log"))
    assert (run.wait(), run.stdout) == (0, "the log\n")


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.also_on_nfs
def test_a_cancel_while_sbatch_is_in_flight_leaves_no_job(cluster, when):
    gate = "touch in-flight; until [ -e go ]; do sleep 0.05; done"
    slow = cluster.wrap("sbatch", gate if when == "before" else f'id=$($real "$@"); {gate}; echo $id; exit')
    run = cluster.spawn(f"{slow} exec aicrun submit --hold -- touch ran")
    until(cluster.path("in-flight").exists)
    run.signal("TERM")
    until(cluster.path(f"{cluster.state}/runs/{run.key}/cancel.json").exists)
    cluster.write("go", "")
    assert run.wait() == 143
    cluster.assert_nothing_left()


@pytest.mark.also_on_nfs
def test_a_job_that_starts_after_its_run_was_cancelled_runs_nothing(cluster):
    run = cluster.spawn(f"{cluster.wrap('scancel', 'touch asked; exit 0')} exec aicrun submit --hold -- touch ran")
    job = run.job
    run.signal("TERM")
    until(cluster.path("asked").exists)
    cluster.sh(f"scontrol release {job}")
    assert run.wait() == 143 and not cluster.path("ran").exists()


@pytest.mark.also_on_nfs
def test_a_session_that_dies_is_replaced_and_the_verdict_holds(cluster):
    run = cluster.spawn(f"exec aicrun submit -- {GATED} 7")
    run.await_output("started\n")
    cluster.kill("KILL", *cluster.processes("_session"))
    run.await_output("a new one takes over")
    cluster.write("go", "")
    assert (run.wait(), run.stdout, cluster.read("runs")) == (7, "started\ndone\n", "ran\n")


def test_a_cancel_that_cannot_be_written_down_still_ends_the_job(cluster):
    run = cluster.spawn(f"exec aicrun submit --hold -- {GATED} 0")
    assert run.job
    cluster.sh(f"chmod a-w {cluster.state}/runs/{run.key}")
    run.signal("TERM")
    until(lambda: not cluster.jobs())


@pytest.mark.parametrize(
    ("mount", "complaint"), [("ro", "Read-only file system"), ("size=4k,mode=777", "No space left")]
)
@pytest.mark.cold
def test_a_state_directory_that_takes_nothing_is_an_error_before_any_job(cluster, mount, complaint):
    cluster.sh(f"mkdir state; mount -t tmpfs -o {mount} none state; head -c 4096 /dev/zero >state/fill || true", "root")
    cluster.afterwards("umount state")
    before = cluster.sh("squeue -h -t all -o %A").split()
    done = cluster.run("aicrun submit -- true")
    assert done.returncode == 125 and complaint in done.stderr and "AICRUN_STATE_DIR" in done.stderr
    assert set(cluster.sh("squeue -h -t all -o %A").split()) <= set(before)
