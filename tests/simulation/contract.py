"""What the life cycle relies on in a scheduler. Each clause runs on the fake, and on real Slurm inside the test cluster.

python -m tests.simulation.contract CLAUSE     on a head node of the test cluster
"""

import os
import subprocess
import sys
from pathlib import Path

from aicrun.errors import UsageError
from aicrun.records import files
from aicrun.records.identity import Job
from aicrun.schedulers import base, detect
from aicrun.schedulers.base import tag
from aicrun.settings import Settings
from tests.simulation.kernel import Kernel
from tests.simulation.scheduler import Controller, FakeSlurm

CLAUSES = {}
FOREVER = 300


def clause(function):
    CLAUSES[function.__name__] = function
    return function


class Bench:
    """A scheduler, and jobs that sleep and then exit with a code."""

    def submit(self, *options, seconds=0, code=0):
        token, scheduler = files.new_token(), self.scheduler
        is_array = any(option.startswith("--array") for option in options)
        job = Job(scheduler.name, scheduler.cluster, "", scheduler.probe.user, token, array=is_array)
        argv = ["--output=/dev/null", "--job-name=work", f"--comment={tag(token)}", *options]
        return scheduler.submit(job, self.script(token, seconds, code), argv, dict(os.environ))

    def until(self, job, *states):
        """Returns its statuses once they are these."""
        clock = self.scheduler.clock
        deadline = clock.now() + 60
        while True:
            statuses = self.scheduler.status(job)
            if [status.state for status in statuses] == list(states):
                return statuses
            assert clock.now() < deadline, statuses
            clock.sleep(0.05)


class Real(Bench):
    def __init__(self):
        self.scheduler = detect.named("slurm", Settings())

    def script(self, token, seconds, code):
        Path(token).write_text(f"#!/bin/sh\nsleep {seconds}\nexit {code}\n")
        return os.path.abspath(token)

    def requeue(self, job):
        subprocess.run(["scontrol", "requeue", job.id], check=True)

    def run(self, clause):
        clause(self)


class Fake(Bench):
    def __init__(self):
        self.kernel, self.work = Kernel(0), {}
        self.controller = Controller(self.kernel, self._sleep_and_exit)
        self.scheduler = FakeSlurm(Settings(), self.controller)

    def script(self, token, seconds, code):
        self.work[token] = seconds, code
        return f"/scripts/{token}"

    def requeue(self, job):
        self.controller.requeue(next(one for one in self.controller.jobs if one.id == job.id))

    def run(self, clause):
        user = self.kernel.spawn("head", "user", lambda: clause(self))
        assert self.kernel.run(10_000, until=lambda: not user.alive)
        self.kernel.shut_down()

    def _sleep_and_exit(self, job):
        seconds, code = self.work[job.token]
        self.kernel.sleep(seconds)
        return code


@clause
def a_job_is_found_by_its_token_alone(bench):
    job = bench.submit("--hold")
    assert bench.scheduler.find(job.token) == [job.id] and bench.scheduler.find(files.new_token()) == []
    [status] = bench.until(job._replace(id=""), "PENDING")
    assert (status.id, status.final, status.name, status.nodes) == (job.id, False, "work", "")
    assert abs(int(status.submitted) - bench.scheduler.clock.wall()) < 30


@clause
def the_state_follows_the_exit_code(bench):
    passing, failing = bench.submit(), bench.submit(code=3)
    statuses = bench.until(passing, "COMPLETED") + bench.until(failing, "FAILED")
    assert [(status.final, status.exit_code) for status in statuses] == [(True, 0), (True, 3)]
    assert bench.scheduler.ended(passing) and bench.scheduler.find(passing.token) == [passing.id]


@clause
def a_cancel_ends_a_waiting_job_and_a_running_one(bench):
    waiting, running = bench.submit("--hold"), bench.submit(seconds=FOREVER)
    bench.until(running, "RUNNING")
    assert bench.scheduler.ended(running) is False
    for job in (waiting, running):
        assert [(status.state, status.final) for status in bench.scheduler.cancel(job, 60)] == [("CANCELLED", True)]


@clause
def a_cancel_that_comes_too_late_changes_nothing(bench):
    bench.until(job := bench.submit(), "COMPLETED")
    bench.scheduler.send_cancel([job.id], job.cluster)
    assert [status.state for status in bench.scheduler.status(job)] == ["COMPLETED"]


@clause
def an_id_that_is_unknown_is_no_error(bench):
    assert bench.scheduler.lookup("987654") == []


@clause
def the_later_holder_of_an_id_is_left_alone(bench):
    holder = bench.submit("--hold")
    earlier = holder._replace(token=files.new_token(), submitted="1", name="work")
    assert bench.scheduler.cancel(earlier, 5) == [] and bench.scheduler.ended(earlier)
    bench.until(holder, "PENDING")


@clause
def a_requeue_keeps_the_id_and_moves_the_submit_time(bench):
    [before] = bench.until(job := bench.submit("--requeue", seconds=FOREVER), "RUNNING")
    clock = bench.scheduler.clock
    while clock.wall() < int(before.submitted) + 1:
        clock.sleep(0.1)
    bench.requeue(job)
    deadline = clock.now() + 60
    while (after := bench.scheduler.status(job)[0]).submitted == before.submitted:
        assert clock.now() < deadline
        clock.sleep(0.05)
    assert (after.id, after.final) == (before.id, False)


@clause
def an_arrays_id_stands_for_all_its_tasks_and_is_one_of_them(bench):
    job = bench.submit("--array=1-2", seconds=FOREVER)
    statuses = bench.until(job, "RUNNING", "RUNNING")
    assert {status.array for status in statuses} == {job.id}
    [own] = [status for status in statuses if status.id == job.id]
    bench.scheduler.send_cancel([own.task], job.cluster)
    bench.until(job, *("CANCELLED" if status is own else "RUNNING" for status in statuses))
    bench.scheduler.send_cancel([job.id], job.cluster)
    bench.until(job, "CANCELLED", "CANCELLED")


@clause
def an_overview_agrees_with_a_lookup(bench):
    states = {bench.submit("--hold"): ["PENDING"], bench.submit(code=3): ["FAILED"]}
    states[bench.submit("--array=1-2", seconds=FOREVER)] = ["RUNNING", "RUNNING"]
    looked_up = {job: bench.until(job, *expected) for job, expected in states.items()}
    shown = base.Overview(bench.scheduler)

    def essence(statuses):
        return sorted((status.id, status.state, status.final, status.nodes, status.array) for status in statuses)

    for job, statuses in looked_up.items():
        assert essence(shown.of(statuses[0].identifying(job))) == essence(statuses)
        assert shown.of(job._replace(submitted="1")) == []
        bench.scheduler.cancel(job, 60)


@clause
def a_cancel_of_many_leaves_the_later_holder_of_an_id_alone(bench):
    jobs = [bench.submit("--hold") for _ in range(3)]
    *ours, holder = (bench.until(job, "PENDING")[0].identifying(job) for job in jobs)
    ended = base.cancel_many(bench.scheduler, [*ours, holder._replace(submitted="1")], 60)
    assert {job: status.state for job, status in ended.items()} == dict.fromkeys(ours, "CANCELLED")
    bench.until(holder, "PENDING")


@clause
def a_rejection_is_an_error_of_the_users(bench):
    try:
        bench.submit("--partition=nowhere")
    except UsageError:
        return
    raise AssertionError("it was accepted")


if __name__ == "__main__":
    Real().run(CLAUSES[sys.argv[1]])
    print("holds")
