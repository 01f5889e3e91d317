"""`aicrun exec`: one command, on the GPUs that its job owns, with nothing left behind."""

import os
import signal
from typing import NamedTuple

from aicrun import messages, text, trace
from aicrun.ci import runner as ci
from aicrun.containers import context as contexts
from aicrun.containers import labels, shims
from aicrun.containers.context import Context
from aicrun.errors import AicrunError
from aicrun.gpus.model import Machine
from aicrun.health import check
from aicrun.health.readings import Reading
from aicrun.node import allocations, causes, own_job, submitted, supervisor, watchdog
from aicrun.node.output import Output
from aicrun.records import files
from aicrun.records.identity import Process
from aicrun.records.record import Header, Progress, Record
from aicrun.records.store import Store
from aicrun.records.verdict import Finding, Verdict
from aicrun.runs import environment, lease, processes, teardown, watch
from aicrun.schedulers.base import Allocation
from aicrun.settings import Settings

_PULSE_EVERY, _PUBLISH_EVERY = 1, 0.25


class Work(NamedTuple):
    command: tuple[str, ...]
    gpus: int | None = None
    keep_job: bool = False
    repo: str = ""
    ref: str = ""
    stage: str = ""
    payload_of: str = ""  # for a job's own script: its name in the run's record
    streamed: bool = False  # somebody follows its output
    on_head: bool = False  # the command of `aicrun run`, which owns no GPU of a cluster


class Execution:
    def __init__(self, work: Work, settings: Settings, parent: Record | None = None) -> None:
        self.work, self.settings = work, settings.anchored()
        step = [] if work.payload_of else ci.step_processes()
        self.watch = watch.Watch(watch.death_of(step, "the CI step has ended"))
        self.strangers = processes.children()  # as the shell's `> >(tee log)`: ours by birth, but not the command's
        self.above = contexts.inherited() if not work.payload_of else None
        self.record = self._create_record(parent or Record.inherited())
        self.watch.conditions.append(watch.sentinel(self.record))
        if self.record.nested and not self.above and (held := lease.JobLease.of(self.record.root)):
            self.watch.conditions.append(watch.every(_PULSE_EVERY, held.check))
        if work.payload_of:
            self.watch.conditions.append(watch.every(_PULSE_EVERY, self.record.pulse))
            messages.redirect(self.record.log_message)
        self.output = Output()
        if work.streamed:
            self.watch.conditions.append(watch.every(_PUBLISH_EVERY, self.output.publish))
        self.command = supervisor.Supervisor(self.record, self.watch)
        self.progress = Progress()
        self.context: Context | None = None
        self.watchdog: watchdog.Watchdog | None = None
        self.readings: list[Reading] = []
        self.findings: list[Finding] = []
        self.vendor, self.detaches = "", False

    def run(self) -> Verdict:
        first: int | None = None
        try:
            verdict = self._conduct()
        except watch.Ended as ended:
            verdict, first = ended.verdict, ended.signal
        except (AicrunError, OSError) as error:
            trace.failure(error)
            verdict = Verdict.of_error(error)
        verdict = self._conclude(verdict, first)
        if first and self.context and not (self.work.keep_job or self.above):
            own_job.cancel(self.context.allocation, self.settings)
        return verdict

    def _create_record(self, parent: Record | None) -> Record:
        names, token = ci.name_run(self.work.stage, self.work.command, self.settings.leg), files.new_token()
        run = Header(
            "exec", token, self.work.command, os.getuid(), Process.current(), names.stage, names.url, names.artifacts
        )
        if parent and (self.work.payload_of or parent.root.closing() is None):
            name = self.work.payload_of or f"{parent.header.token}_{token}"
            return Store.of(parent).create(name, run, inside=parent)
        return Store(self.settings.path("state_dir")).create(names.key, run)

    def _conduct(self) -> Verdict:
        work, settings, record = self.work, self.settings, self.record
        self.watch.check()
        if not self.above:
            teardown.sweep(Store.of(record), settings)
        scheduler, machine, offer = allocations.resolve(settings, self.above and self.above[1], on_head=work.on_head)
        self._note(job=offer.job)
        if scheduler is None:
            allocation = offer.narrowed(work.gpus)
        else:
            count = self._count(offer)
            allocation = allocations.borrow(offer, count, record) or scheduler.reserve(offer, count, self.watch.pause)
        context = self._take_charge(allocation, machine)
        if verdict := self._check_gpus(context):
            return verdict

        changes = environment.of_gpus(allocation, machine) | environment.of_run(record, settings)
        if work.repo:
            from aicrun.worktrees import worktree

            cwd = str(worktree.make(record, work.repo, work.ref, settings, self.watch.pause).checkout)
            changes |= {"AICRUN_WORKTREE": cwd, "PWD": cwd}
            os.chdir(cwd)  # a container command's files are found from here
        supervisor.adopt_orphans()
        argv, path = self._fenced(context, machine)
        outputs = self.output.relay() if work.streamed else [None, None]
        self.watch.pause(0)
        self.watch.check()
        self._note(started=True)
        self.watch.conditions.append(
            watch.deadline(settings.timeout, f"the command ran for {text.duration(settings.timeout)}, its --timeout")
        )
        self.command.start(argv, environment.changed(changes | path), outputs)
        os.chdir("/")
        status = self.command.wait()
        if status == 0:
            submitted.await_submitters(record, self._spared(), self.watch.pause)
        return Verdict.of_command(status)

    def _count(self, offer: Allocation) -> int | None:
        if self.work.gpus is None and offer.scheduler == "local" and self._may_be_container():
            from aicrun.containers.commands import launch

            return None if launch.needs_gpus(self.work.command) else 0
        return self.work.gpus

    def _may_be_container(self) -> bool:
        """The adapters are imported only for a command that can need them."""
        words = (word for argument in self.work.command for word in argument.split())
        return any(os.path.basename(word) in shims.CONTAINER_PROGRAMS for word in words)

    def _take_charge(self, allocation: Allocation, machine: Machine) -> Context:
        """Put on file what we own, with a watchdog to answer for it, before anything is started."""
        self.vendor = machine.vendor
        self._note(node=allocation.node, gpus=tuple(gpu.device for gpu in allocation.gpus), **self.output.places())
        until = self.above[0].header.creator if self.above else watchdog.anchor(allocation.job)
        self.watchdog = watchdog.Watchdog(self.record, self.settings, allocation.job, until)
        context = allocations.context_for(allocation, self.settings, self.record, self.above and self.above[1], until)
        context.labels[labels.PROCESSES] = " ".join(map(str, self.record.keepers()))
        self.context = context._replace(lifeline=self.watchdog.lifeline)
        self.record.write("context", self.context)
        return self.context

    def _check_gpus(self, context: Context) -> Verdict | None:
        if self.settings.check == "off" or self.above:
            return None
        self.readings, self.findings = check.before(context, self.vendor, self.watch.pause)
        if self.findings and self.settings.check == "fail":
            return Verdict.infrastructure("health", "the command was not started: its GPUs are not fit to use")
        for finding in self.findings:
            messages.warn(finding.summary, finding.evidence)
        return None

    def _fenced(self, context: Context, machine: Machine) -> tuple[list[str], environment.Changes]:
        if self._may_be_container():
            from aicrun.containers.commands import launch
            from aicrun.containers.owner import Owner

            if prepared := launch.prepare(self.work.command, Owner(context, machine, self.record, direct=True)):
                self.detaches = prepared.detaches
                return prepared.argv, environment.path_with(None)
        queues = context.allocation.scheduler in ("slurm", "spur")
        names = shims.CONTAINER_PROGRAMS + (shims.SCHEDULER_PROGRAMS if queues else ())
        return list(self.work.command), environment.path_with(shims.install(self.settings.path("state_dir"), names))

    def _conclude(self, verdict: Verdict, first: int | None) -> Verdict:
        record, ending = self.record, teardown.Teardown(self.record, self.settings)
        verdict = verdict._replace(
            job=self.progress.job.id if self.progress.job else "", node=self.progress.node, gpus=self.progress.gpus
        )
        with ending.step():
            record.write("verdict", verdict)
        if self.detaches and not verdict.code and not self.work.payload_of and self.watchdog and self.watchdog.hold():
            return verdict

        if not record.nested:
            submitted.settle_jobs(ending, verdict)
        ending.stop(first or signal.SIGTERM, self._spared())
        self.output.flush()
        self.output.publish()
        if self.command.started and verdict.source != "command":
            verdict = causes.with_status(verdict, self.command.reap(), signalled=bool(first))
        if self.context and not self.above and not self.work.on_head:
            verdict = causes.diagnose(
                verdict, self.findings, self.readings, self.vendor, self.output.files, self.settings
            )
            causes.remember(verdict, record, self.context)
        with ending.step():
            verdict = causes.explain_binds(verdict, record)
        ending.remove()
        with ending.step():
            self._note(output_end=self.output.files[0].size if self.progress.output else 0)
            record.write("verdict", verdict)
        if not self.work.payload_of:  # the run's session tries again, and then warns
            ending.warn()
        ending.close()
        if self.watchdog:
            self.watchdog.dismiss(guard_too=ending.settled and not ending.left)
        return verdict

    def _spared(self) -> list[Process]:
        """Our children that are not the command's."""
        return [*filter(None, [self.watchdog.process if self.watchdog else None]), *self.output.relays, *self.strangers]

    def _note(self, **facts: object) -> None:
        self.progress = self.progress._replace(**facts)  # type: ignore[arg-type]
        self.record.write("progress", self.progress)
