"""The one teardown. It is driven by the record, and safe to repeat or to run from another process."""

import contextlib
import signal
from collections.abc import Callable, Collection

from aicrun import messages, trace
from aicrun.containers.context import EngineUse
from aicrun.errors import AicrunError, collected
from aicrun.records import fresh
from aicrun.records.identity import Process, this_host
from aicrun.records.record import Closing, Record, Submission
from aicrun.records.store import Store
from aicrun.records.verdict import Verdict
from aicrun.runs import processes
from aicrun.schedulers import detect
from aicrun.settings import Settings

UNCHECKED = "cannot be checked from here"
JOB_PATIENCE = 45  # beyond Slurm's usual KillWait


class Teardown:
    """Each step collects what it could not remove, and the next step runs all the same."""

    def __init__(self, record: Record, settings: Settings) -> None:
        self.record, self.settings = record, settings
        self.left: list[str] = []
        self.settled = False  # no process had to be ended, so no create can still be in flight

    def run(self, verdict: Verdict) -> list[str]:
        """All of it, for a run whose keeper is gone. `verdict` stands only if the run has none."""
        with self.step():
            self.record.write("verdict", verdict, replace=False)
        self.cancel_jobs(verdict)
        self.stop()
        self.remove()
        self.close()
        return self.left

    def step(self) -> contextlib.AbstractContextManager[None]:
        return collected(self.left)

    def cancel_jobs(self, why: Verdict, known: Collection[Submission] = (), finished: Collection[str] = ()) -> None:
        """The sentinel goes first: a submitter writes ahead and then looks for it, so one of us sees the other."""
        with self.step():
            self.record.cancel(why)
        for patience in (0, self.settings.grace + JOB_PATIENCE):  # tell them all, then wait
            jobs = {submission.job.token: submission.job for submission in known}  # in case the record is unreadable
            with self.step():
                jobs = {s.job.token: s.job for s in self.record.submissions() if not s.rejected} | jobs
            for job in (job for token, job in jobs.items() if token not in finished):
                with self.step() if patience else trace.ignoring(AicrunError, OSError):
                    statuses = detect.of_job(job, self.settings).cancel(job, patience)
                    self.left += [f"job {s.id} is still {s.state}" for s in statuses if patience and not s.final]

    def stop(self, first: int = signal.SIGTERM, spared: Collection[Process] = ()) -> None:
        """Processes and containers, here and in the execs below this one."""
        with self.step():
            if self.record.header.creator.host == this_host():
                self._stop_here(first, spared)
            elif any(not use.guarded for use in self._uses()):
                self.left.append(f"containers on {self.record.header.creator.host} {UNCHECKED}")
        with self.step():
            for child in self.record.children():
                with self.step():
                    if child.closing() != Closing() and is_abandoned(child, self.settings):
                        self.left += Teardown(child, self.settings).run(Verdict.cancelled("its exec was killed", 9))

    def remove(self) -> None:
        with self.step():
            owners = [r for r in {self.record, self.record.root} if fresh.exists(r.path / "worktree.json")]
            if not owners:
                return
            from aicrun.worktrees import worktree

            below = (use for record in self.record.children() for use in record.read_all("engines", EngineUse))
            engines = {use.engine.name: use.engine for use in (*self._uses(), *below)}.values()
            if self.record.nested:  # the head node, which removes the run's tree, may have no engine
                worktree.reclaim(self.record.root, engines)
            self.left += worktree.remove(self.record, engines)

    def close(self) -> None:
        self.left = list(dict.fromkeys(self.left))
        with self.step():
            Store.of(self.record).close(self.record, self.left)

    def warn(self) -> None:
        if self.left:
            messages.warn(
                "not everything could be cleaned up. The verdict stands.",
                *dict.fromkeys(self.left),
                f"aicrun tries again later; `aicrun cleanup --run {self.record.key}` does so now.",
            )

    def _uses(self) -> list[EngineUse]:
        return self.record.read_all("engines", EngineUse)

    def _stop_here(self, first: int, spared: Collection[Process]) -> None:
        uses: list[EngineUse] = []
        with self.step():
            uses = self._uses()
        spared = {*spared, *(use.guard for use in uses if use.guard)}
        finishers = [self._ending(use) for use in uses]
        with self.step():
            any_ran, left = processes.end(self.record, self.settings.grace, spared, first)
            self.left += left
            self.settled = not any_ran
        if not self.settled:  # a shim may have been about to use another engine
            with self.step():
                finishers += [self._ending(use) for use in self._uses() if use.engine not in [u.engine for u in uses]]
        for finish in finishers:
            with self.step():
                self.left += finish(self.settled)

    def _ending(self, use: EngineUse) -> Callable[[bool], list[str]]:
        from aicrun.containers.removal import Stopping

        return Stopping(use, self.record.header.token, self.settings.grace).finish


def is_abandoned(record: Record, settings: Settings) -> bool:
    """Only on proof: whoever kept the record is dead, or ran in a job that has ended."""
    if (kept := record.kept()) is not None:
        return not kept
    job = record.progress().job
    try:
        scheduler = detect.of_job(job, settings) if job else None
        return bool(job and scheduler and scheduler.ended(job) and scheduler.knows_node(record.progress().node))
    except AicrunError:
        return False


def sweep(store: Store, settings: Settings) -> None:
    """Finish what earlier runs on this host left. A run that is still undecided is left for a reconnect to adopt."""
    for record in store.unfinished(this_host(), quiet=True):
        with trace.ignoring(AicrunError, OSError):
            if record.kept() is not False:
                continue
            why = Verdict.cancelled("its exec was killed", 9) if record.header.kind == "exec" else record.cancellation()
            if why:
                Teardown(record, settings._replace(grace=0)).run(why)
