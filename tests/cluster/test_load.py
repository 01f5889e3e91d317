"""What a run asks of the controller does not grow with its jobs or its tasks, and its verdict stays true."""

import re

import pytest

from tests.rig.cluster import GATE, STUBBORN, seen
from tests.waiting import until

HELD = 'for n in $(seq {}); do sbatch --parsable --hold -o /dev/null --wrap "exit $((n == 3))"; done'


def noting(cluster, **bodies):
    """Each call of the scheduler's clients leaves a line."""
    for program in ("squeue", "scontrol", "scancel"):
        path = cluster.wrap(program, f'echo "{program} $*" >>{cluster.cwd}/calls\n{bodies.get(program, "")}')
    return path


def waiting_run(cluster, count, **bodies):
    cluster.write("many", f"#!/bin/bash\n{HELD.format(count)}; echo sent")
    run = cluster.spawn(f"{noting(cluster, **bodies)} exec aicrun run -- ./many")
    run.await_output("sent")
    return run, re.findall(r"(?m)^\d+$", run.stdout)


def overviews(cluster):
    return cluster.read("calls").count("%A|%i")


def test_waiting_jobs_are_asked_about_and_cancelled_together(cluster):
    run, jobs = waiting_run(cluster, 8)
    cluster.write("calls", "")
    until(lambda: overviews(cluster) >= 2)
    cluster.write("calls", "")
    until(lambda: overviews(cluster) >= 2)
    run.signal("TERM")
    assert run.wait() == 143
    calls = cluster.read("calls")
    assert "show job" not in calls and sorted(re.search("(?m)^scancel (.*)", calls)[1].split()) == sorted(jobs), calls
    cluster.assert_nothing_left()


def test_among_waiting_jobs_each_end_is_noticed(cluster):
    run, jobs = waiting_run(cluster, 5)
    cluster.sh(f"scancel {jobs[4]}; scontrol release {','.join(jobs[:4])}")
    assert run.wait() == 1 and re.search(rf"job {jobs[2]}\b", run.stderr), run.stderr
    cluster.assert_nothing_left()


def test_a_site_without_the_overview_is_asked_job_by_job(cluster):
    run, jobs = waiting_run(cluster, 2, squeue='[[ $* != *"%A|%i"* ]] || exit 1')
    until(lambda: overviews(cluster))
    cluster.sh(f"scancel {jobs[1]}; scontrol release {jobs[0]}")
    assert run.wait() == 143 and "does not answer" not in run.stderr, run.stderr


def test_a_silent_controller_is_not_asked_for_each_job(cluster):
    down = f"[ ! -e {cluster.cwd}/down ] || exit 1"
    run, jobs = waiting_run(cluster, 6, squeue=down, scontrol=down)
    cluster.write("down", "")
    run.await_output("does not answer")
    cluster.write("calls", "")
    until(lambda: overviews(cluster) >= 2)
    assert len(set(re.findall(r"show job (\d+)", cluster.read("calls")))) == 1
    cluster.sh(f"rm down; scontrol release {','.join(jobs)}")
    assert run.wait() == 1 and run.stderr.count("does not answer") == 1, run.stderr


def test_the_tasks_of_a_step_ask_once_on_each_node_and_keep_their_own_gpus(cluster):
    cluster.neighbour()
    step = "srun -n4 --gpus-per-task=1 --output=task%t hsa-agents"
    cluster.sh(f"{noting(cluster)} aicrun submit -N2 --ntasks-per-node=2 --gres=gpu:2 -- sh -c '{step}; {step}'")
    assert cluster.read("calls").count("-d show job") == 1 + 2 * 2
    assert [seen(cluster.read(f"task{task}")) for task in range(4)] == [cluster.gpus(at, 1) for at in (3, 4, 0, 1)]
    assert len(list(cluster.path(f"{cluster.state}/answers").glob("*/*"))) == 2


@pytest.mark.thorough
def test_a_run_that_has_been_quiet_shows_its_next_line_and_its_end(cluster):
    cluster.keep_state_on_nfs()
    run = cluster.spawn(f"exec aicrun submit -- sh -c '{GATE}; echo late; exit 3'")
    pulse = until(lambda: next(cluster.path(f"{cluster.state}/runs").glob("*/execs/*/pulse"), None))
    until(lambda: re.search(r" [3-9]$", pulse.read_text()))
    cluster.write("go", "")
    assert (run.wait(), run.stdout) == (3, "late\n")


@pytest.mark.thorough
def test_the_guard_removes_many_containers(cluster):
    start = f"for n in $(seq 12); do docker run -d rig/busybox {STUBBORN} & done; wait; echo ready; sleep 300"
    cluster.write("many", f"#!/bin/bash\n{start}")
    job = cluster.sbatch("aicrun exec -- ./many").await_output("ready")
    assert len(cluster.containers()) == 13
    cluster.sh(f"scancel -f -s KILL {job.id}")
    cluster.assert_nothing_left()
