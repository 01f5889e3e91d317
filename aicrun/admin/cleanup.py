"""`aicrun cleanup`: ending what was left, by job, by run, or wherever its keeper is proven dead."""

import os
import signal
import time
from typing import NamedTuple

from aicrun.admin import ageing
from aicrun.containers import labels, removal
from aicrun.containers.engine import Container, Engine
from aicrun.errors import Refusal, Unreachable, collected
from aicrun.head import spawn
from aicrun.records.identity import Job, Process, this_host
from aicrun.records.record import Closing, Header, Record
from aicrun.records.store import Store
from aicrun.records.verdict import Verdict
from aicrun.runs import teardown
from aicrun.schedulers import detect, hostlist
from aicrun.schedulers.base import Scheduler
from aicrun.settings import Settings

_KEEPER_PATIENCE = 10  # beyond the grace


class Report(NamedTuple):
    done: tuple[str, ...]
    left: tuple[str, ...]  # known to be still there
    unchecked: tuple[str, ...]


class Cleanup:
    def __init__(self, settings: Settings, *, dry_run: bool = False) -> None:
        self.settings, self.dry_run = settings.anchored(), dry_run
        self.store = Store(settings.path("state_dir"))
        self.done: list[str] = []
        self.left: list[str] = []
        self.unchecked: list[str] = []

    def report(self) -> Report:
        return Report(*(tuple(dict.fromkeys(lines)) for lines in (self.done, self.left, self.unchecked)))

    def job(self, job_id: str) -> None:
        scheduler = detect.detect(self.settings)
        statuses = scheduler.lookup(job_id)
        if others := {status.user for status in statuses} - {scheduler.probe.user}:
            raise Refusal(
                f"job {job_id} belongs to {others.pop()}, not to {scheduler.probe.user}. Nothing was touched."
            )
        if not statuses:
            self.unchecked.append(f"{scheduler.name} does not know job {job_id}: it ended long ago, or never existed")
        jobs = scheduler.members(statuses)
        for patience in (0, self.settings.grace + teardown.JOB_PATIENCE):  # tell them all, then wait
            for job in jobs:
                self._cancel(scheduler, job, patience)
        if self.left:
            return
        ids = {job_id, *(job.id for job in jobs)}
        for record in list(self.store.unfinished()):
            with collected(self.left):
                if any(job.id in ids and job.cluster == scheduler.cluster for job in _jobs_of(record)):
                    self._after_job(record)
        self._containers(ids)
        if elsewhere := {node for status in statuses for node in hostlist.expand(status.nodes)} - {this_host()}:
            self.unchecked.append(
                f"containers on {', '.join(sorted(elsewhere))} cannot be checked from here. Their guard removes them; "
                "where there is none, the next exec on that node does, or this command run there"
            )

    def run(self, record: Record) -> None:
        if record.header.uid != os.getuid():
            raise Refusal(f"run {record.key} is another user's. Nothing was touched.")
        if record.closing() is None and not teardown.is_abandoned(record, self.settings):
            self._act(f"cancel run {record.key}", f"cancelled run {record.key}")
            if self.dry_run:
                return
            record.cancel(Verdict.cancelled("by `aicrun cleanup`"))
            self._await(record, self.settings.grace + _KEEPER_PATIENCE)
            if record.closing() is None and not self._stop_keepers(record):
                self.left.append(f"run {record.key} is kept on {record.header.creator.host}, and has not answered yet")
                ending = teardown.Teardown(record, self.settings)
                ending.cancel_jobs(Verdict.cancelled("by `aicrun cleanup`"))
                self.left += ending.left
                return
        self._tear_down(record)

    def claimed(self, key: str, token: str) -> None:
        """The run that a runner asked for. If it has not arrived yet, it will find itself cancelled."""
        if not self.dry_run:
            record = self.store.create(key, Header("submit", token, (), os.getuid(), Process.current()))
            if record.header.creator != Process.current():
                self.run(record)
            else:
                teardown.Teardown(record, self.settings).run(Verdict.cancelled("its CI job had ended"))
            return
        for record in self.store.unfinished():
            if record.header.token == token:
                self.run(record)

    def orphans(self, older_than: float) -> None:
        for record in sorted(self.store.unfinished(), key=lambda record: record.nested):
            with collected(self.left):
                if record.closing() == Closing():
                    self.store.close(record, [])  # it was killed at its very last step
                elif record.is_vacant() and not record.cancellation():
                    self._adopt(record)
                elif record.closing() or teardown.is_abandoned(record, self.settings):
                    self._tear_down(record)
                elif record.kept() is None and not record.progress().job:
                    self.unchecked.append(f"run {record.key} is kept on {record.keepers()[0].host}: run this there")
        self._containers()
        for what, remove in ageing.expired(self.store, self.settings, older_than):
            with collected(self.left):
                if trouble := None if self.dry_run else remove():
                    self.left.append(f"{what} could not be removed ({trouble})")
                else:
                    self._act(f"remove {what}", f"removed {what}")

    def _cancel(self, scheduler: Scheduler, job: Job, patience: float) -> None:
        statuses = scheduler.status(job)
        if all(status.final for status in statuses):
            return
        self._act(f"cancel job {job.id}", f"cancelled job {job.id}")
        if not self.dry_run and (live := [s for s in scheduler.cancel(job, patience) if patience and not s.final]):
            self.done = [line for line in self.done if line != f"cancelled job {job.id}"]
            self.left.append(f"job {job.id} is still {live[0].state}")

    def _after_job(self, record: Record) -> None:
        """A keeper that lives sees the job's end by itself. The other jobs of its run are not ours to end."""
        if record.is_vacant() and not self.dry_run:
            spawn.ensure(record, None)
        if record.header.kind == "submit" and not self.dry_run:
            self._await(record, self.settings.grace + 2)
        if teardown.is_abandoned(record, self.settings) or (self.dry_run and record.header.kind != "run"):
            self._tear_down(record)

    def _adopt(self, record: Record) -> None:
        """Its jobs go on. If they have ended, the new session has only to finish the run."""
        if not self.dry_run:
            spawn.ensure(record, None)
            if self._jobs_ended(record):
                self._await(record, self.settings.grace + _KEEPER_PATIENCE)
        self._act(f"adopt the run {record.key}", f"adopted the run {record.key}")

    def _jobs_ended(self, record: Record) -> bool:
        jobs = [submission.job for submission in record.submissions() if not submission.rejected]
        return all(detect.of_job(job, self.settings).ended(job) for job in jobs)

    def _await(self, record: Record, patience: float) -> None:
        deadline = time.monotonic() + patience
        while record.closing() is None and record.kept() is not False and time.monotonic() < deadline:
            time.sleep(0.05)

    def _stop_keepers(self, record: Record) -> bool:
        """One that is stopped or hung has had its chance."""
        for process in record.keepers():
            process.signal(signal.SIGKILL)
        self._await(record, 1)
        return teardown.is_abandoned(record, self.settings)

    def _tear_down(self, record: Record) -> None:
        """A record that was closed in good order may still have jobs: a bare exec leaves those that it submitted."""
        submitted, jobs_ended = any(not s.rejected for s in record.submissions()), self._jobs_ended(record)
        if submitted and jobs_ended and record.header.kind != "exec" and not (record.closing() or self.dry_run):
            spawn.ensure(record, None)  # it has a true verdict, and perhaps results, which a session can still fetch
            self._await(record, self.settings.grace + _KEEPER_PATIENCE)
            if record.kept() and not record.closing():
                self.unchecked.append(f"run {record.key} is being finished by a new session")
                return
            self.done += [f"finished the run {record.key}"] * bool(record.closing())
        if record.closing() == Closing() and jobs_ended:
            return
        what = (
            f"the {'task' if record.nested else 'run'} {record.key}"
            + f" on {record.header.creator.host}" * record.nested
        )
        why = Verdict.infrastructure("cancel", "cancelled: its keeper had died, and `aicrun cleanup` ended it")
        left = [] if self.dry_run else teardown.Teardown(record, self.settings).run(record.cancellation() or why)
        self.left += [line for line in left if teardown.UNCHECKED not in line]
        self.unchecked += [line for line in left if teardown.UNCHECKED in line]
        if not left:
            self._act(f"tear down {what}", f"tore down {what}")

    def _containers(self, jobs: set[str] | None = None) -> None:
        for engine in Engine.installed():
            try:
                found = (
                    removal.abandoned(engine, self.settings) if jobs is None or not self.dry_run else self._mine(engine)
                )
            except Unreachable as error:
                self.unchecked.append(f"{engine.kind} on {this_host()} cannot be checked: {str(error).splitlines()[0]}")
                continue
            found = [container for container in found if jobs is None or container.labels.get(labels.JOB) in jobs]
            left = [] if self.dry_run else removal.remove(engine, found)
            self.left += [f"container {container.name} could not be removed" for container in left]
            for name in (container.name for container in found if container not in left):
                self._act(f"remove container {name}", f"removed container {name}")

    @staticmethod
    def _mine(engine: Engine) -> list[Container]:
        return engine.containers(f"{labels.UID}={os.getuid()}", labels.EXEC)

    def _act(self, would: str, did: str) -> None:
        self.done.append(f"would {would}" if self.dry_run else did)


def _jobs_of(record: Record) -> list[Job]:
    own = record.progress().job
    return [*(submission.job for submission in record.submissions()), *([own] if own else [])]
