"""A job that failed fails the run, unless the script cancelled it or it was never to run."""

import shlex
from typing import NamedTuple

import pytest

from aicrun.errors import Unreachable
from aicrun.head import outcomes
from aicrun.head.outcomes import Dependency, Outcome
from aicrun.node.scancel import scancel
from aicrun.probe import Probe
from aicrun.records.identity import Job, Process
from aicrun.records.record import Header, Submission
from aicrun.records.store import Store
from aicrun.records.verdict import Verdict
from aicrun.runs import judge, submissions
from aicrun.schedulers.base import FINAL, NEVER_SATISFIED, JobStatus, Place, Scheduler
from aicrun.settings import Settings

TOKEN = "a" * 16


def status(job_id, state, **more):
    return JobStatus(job_id, "ci", state, state in FINAL, nodes="node1", name="server", **more)


def ended(job_id, end):
    """Return the status and verdict of a job that exited with this code, or ended in this state."""
    if isinstance(end, str):
        return (final := status(job_id, end)), judge.of_job(final, None)
    return (final := status(job_id, "FAILED" if end else "COMPLETED")), judge.of_job(final, Verdict.of_command(end))


def outcome(job_id, ends, **more):
    statuses, tasks = zip(*ends, strict=True)
    return Outcome(job_id, judge.of_tasks(tasks, more.get("array_size", 0), job_id), statuses, tasks, **more)


def code_of(*jobs):
    failures = outcomes.weigh(jobs, jobs).failures
    return judge.fold(failures).code if failures else 0


class Call(NamedTuple):
    """One scancel of the script's, and the job's rows before and after it. A row is `ID[_INDICES]=STATE`."""

    line: str
    before: str = "7=RUNNING"
    after: str = "7=RUNNING"
    inside: str = ""  # the job that makes the call


class Site(Scheduler):
    """Job 7 is ci's, on node1. The real scancel is played by a shell that leaves the file `called`."""

    def __init__(self, call, called):
        super().__init__(Settings(), Probe())
        self.call, self.called = call, called

    def place(self):
        return Place(self.call.inside)

    def lookup(self, job_id, cluster=""):
        return self.status(Job("slurm", "", job_id, "ci"))

    def status(self, job):
        if job.id != "7":
            return []
        rows = (row.split("=") for row in (self.call.after if self.called.exists() else self.call.before).split())
        return [status(name.partition("_")[0], state, indices=name.partition("_")[2]) for name, state in rows]

    def selected_by(self, filters):
        if any(one.startswith("--wckey") for one in filters):
            raise Unreachable("squeue has no such option")
        return {"7"} if set(filters) <= {"--nodelist=node1", "--user=ci"} else set()


@pytest.fixture
def code_after(tmp_path):
    """Make the calls through the shim, let the job's tasks end so, and return the run's exit code."""

    def play(calls, ends, array_size=0, *, is_shimmed=True):
        root = Store(tmp_path / "state").create("key", Header("run", "b" * 16, (), 0, Process.current()))
        if is_shimmed:
            job = Job("slurm", "", "7", "ci", TOKEN, array=bool(array_size))
            root.note_submission(Submission(job, "sbatch", Process.current(), tasks=array_size))
        for number, call in enumerate(calls):
            variables, _, arguments = call.line.partition("scancel ")
            env, called = dict(word.split("=") for word in variables.split()), tmp_path / f"called{number}"
            real = ["/bin/sh", "-c", ': >"$0"', str(called)]
            assert scancel(real, shlex.split(arguments), env, root, Site(call, called)) == 0 and called.exists()
        cancels = submissions.cancels_of(root, TOKEN if is_shimmed else "stray-7")
        return code_of(outcome("7", [ended(*end) for end in ends.items()], array_size=array_size, cancels=cancels))

    return play


@pytest.mark.parametrize(
    ("call", "end", "code"),
    [
        (Call("scancel 7", after="7=COMPLETING"), "CANCELLED", 0),
        (Call("scancel -u ci", after="7=COMPLETING"), "CANCELLED", 0),
        (Call("scancel 7", "7=PENDING", "7=CANCELLED"), "CANCELLED", 0),
        (Call("scancel 7", after="7=FAILED"), 3, 3),  # it failed in the same moment
        (Call("scancel 7", after="7=NODE_FAIL"), "NODE_FAIL", 75),
        (Call("scancel 7", "7=COMPLETING", "7=CANCELLED"), "CANCELLED", 143),  # another was quicker
        (Call("scancel 7"), "CANCELLED", 143),  # it had no effect, and another's had
        (Call("scancel 8", after="7=CANCELLED"), "CANCELLED", 143),
        (Call("scancel --name=spare", after="7=FAILED"), 3, 3),
        (Call("scancel --name=spare", after="7=CANCELLED"), "CANCELLED", 143),
        (Call("scancel 7", after="7=COMPLETING", inside="7"), "CANCELLED", 143),  # it gives up
        (Call("scancel -s HUP 7"), "CANCELLED", 143),  # it survived the signal
        (Call("scancel -b -s TERM 7"), 143, 0),
        (Call("scancel -b -s TERM 7"), 3, 3),
        (Call("scancel -b -s CONT 7"), 3, 3),
    ],
    ids=str,
)
def test_a_scancel_excuses_only_the_end_that_it_has_caused(code_after, call, end, code):
    assert code_after([call], {"7": end}) == code


@pytest.mark.parametrize(
    ("call", "end", "code"),
    [
        (Call("scancel 7", after="7=COMPLETING"), "CANCELLED", 0),
        (Call("scancel 7", "7=CANCELLED", "7=CANCELLED"), "CANCELLED", 143),  # another was quicker
        (Call("scancel --state=PENDING 7"), "CANCELLED", 143),  # it had no effect, and another's had
        (Call("scancel 7", after="7=COMPLETING", inside="7"), "CANCELLED", 143),  # it gives up
        (Call("scancel -s HUP 7"), "CANCELLED", 143),  # it survived the signal
        (Call("scancel -b -s TERM 7"), 143, 0),
    ],
    ids=str,
)
def test_a_job_that_has_passed_the_shims_by_needs_the_same_proof(code_after, call, end, code):
    assert code_after([call], {"7": end}, is_shimmed=False) == code


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("scancel -n server", 0),
        ("scancel -n server -w node1 -u ci", 0),
        ("scancel -n server -w node2", 143),
        ("scancel -n server -A nobody", 143),
        ("scancel -n server --wckey none", 143),
        ("scancel -n server -i", 143),
        ("SCANCEL_ACCOUNT=nobody scancel -n server", 143),
        ("SCANCEL_STATE=PENDING scancel -n server", 143),
        ("SCANCEL_NAME=spare scancel -n server", 0),
        ("SCANCEL_INTERACTIVE=false scancel -n server", 0),
        ("SCANCEL_INTERACTIVE=true scancel -n server", 143),
    ],
)
def test_a_signal_excuses_only_a_job_that_it_has_surely_reached(code_after, line, code):
    assert code_after([Call(f"{line} -b -s TERM")], {"7": 143}) == code


TWO_OF_FOUR = "8_1=RUNNING 9_2=RUNNING"
THIRD_THEN_FIRST = [
    Call("scancel 7_3", f"{TWO_OF_FOUR} 7_3-4=PENDING", f"{TWO_OF_FOUR} 7_4=PENDING"),
    Call("scancel 7_1", f"{TWO_OF_FOUR} 7_4=PENDING", "8_1=COMPLETING 9_2=RUNNING 7_4=PENDING"),
]
ARRAYS = {
    "two tasks": (4, THIRD_THEN_FIRST, {"8": "CANCELLED", "9": 0, "7": 0}, 0),
    "two tasks, and the others fail": (4, THIRD_THEN_FIRST, {"8": "CANCELLED", "9": 3, "7": 3}, 3),
    "a signal to another task": (
        2,
        [Call("scancel -s KILL 7_1", "8_1=RUNNING 7_2=RUNNING", "8_1=RUNNING 7_2=RUNNING")],
        {"8": 137, "7": 137},
        137,
    ),
    "tasks that another has cancelled": (
        4,
        [Call("scancel 7_4", "8_1=RUNNING 7_4=PENDING", "8_1=RUNNING 7_4=CANCELLED")],
        {"8": 0, "7": "CANCELLED"},
        143,
    ),
    "it gives up": (
        3,
        [Call("scancel 7", "7_1=RUNNING", "7_1=COMPLETING", inside="7")],
        {"7": "CANCELLED"},
        143,
    ),
    "all of it": (
        9,
        [Call("scancel 7", "8_1=RUNNING 7_2-9=PENDING", "8_1=COMPLETING 7_2-9=CANCELLED")],
        {"8": "CANCELLED", "7": "CANCELLED"},
        0,
    ),
}


@pytest.mark.parametrize("case", ARRAYS)
def test_in_an_array_the_rule_holds_task_by_task(code_after, case):
    size, calls, ends, code = ARRAYS[case]
    assert code_after(calls, ends, size) == code


def job(job_id, end, **more):
    return outcome(job_id, [ended(job_id, end)], **more)


def stuck(job_id, dependency, state="PENDING"):
    never = status(job_id, state, reason=NEVER_SATISFIED)
    return outcome(job_id, [(never, judge.of_job(never, None))], dependency=dependency)


CANCELLED_BY_SCRIPT = job("1", "CANCELLED", cancels=[submissions.Cancel(("1",))])
CHAINS = {
    "a handler of a job that passed": ([job("1", 0), stuck("2", "afternotok:1")], 0),
    "a chain behind that": ([job("1", 0), stuck("2", "afternotok:1"), stuck("3", "afterok:2"), stuck("4", "3")], 0),
    "a chain behind a job that failed": ([stuck("2", "afterok:1"), stuck("3", "afterok:2"), job("1", 3)], 3),
    "behind another run's job": ([stuck("2", "afterok:1")], 125),
    "the same, and killed for it": ([stuck("2", "afterok:1", "CANCELLED")], 125),
    "behind a cancelled job": ([CANCELLED_BY_SCRIPT, stuck("2", "afterok:1")], 125),
    "that too, killed for it": ([CANCELLED_BY_SCRIPT, stuck("2", "afterok:1", "CANCELLED")], 125),
    "behind both branches": ([job("1", 0), job("2", 0), stuck("3", "afternotok:1"), stuck("4", "afterany:2:3")], 125),
    "a handler that also needs another run's job": ([job("1", 0), stuck("2", "afternotok:1,afterok:9")], 125),
    "a circle": ([stuck("1", "afterok:2"), stuck("2", "afterok:1")], 125),
}


@pytest.mark.parametrize("case", CHAINS)
def test_a_job_that_never_ran_is_excused_only_if_it_waited_for_a_failure(case):
    jobs, code = CHAINS[case]
    assert code_of(*jobs) == code


def test_each_job_that_does_not_count_comes_with_its_reason():
    killed, live = job("4", 143, is_killed_by_script=True), Outcome("5", None)
    jobs = [CANCELLED_BY_SCRIPT, job("2", 0), stuck("3", "afternotok:2"), killed, live]
    reasons = [("1", outcomes.CANCELLED), ("4", outcomes.CANCELLED), ("3", outcomes.NEVER_TO_RUN)]
    assert outcomes.weigh(jobs, jobs) == ([], reasons)


def test_a_step_answers_for_its_own_jobs_though_they_follow_anothers():
    earlier, own = [job("1", 3), job("2", 0), stuck("3", "afternotok:2")], stuck("4", "afterok:3")
    assert outcomes.weigh([own], [*earlier, own]).failures == []


@pytest.mark.parametrize(
    ("spec", "is_blocked"),
    [("afterok:1", True), ("afterok:2:1", True), ("afterok:1?afterok:2", False), ("afterok:2", False), ("", False)],
)
def test_what_waits_for_ever_behind_a_job_that_never_ends(spec, is_blocked):
    assert Dependency.parse(spec).is_blocked({"1"}) == is_blocked
