"""`aicrun exec`: one command, on the GPUs that its job owns, with nothing left behind."""

import functools
import math
import os
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from aicrun import messages, text, trace
from aicrun.ci import runner as ci
from aicrun.clock import Clock
from aicrun.containers import context as contexts
from aicrun.containers import shims
from aicrun.containers.context import Context
from aicrun.gpus.model import Machine
from aicrun.node import fencing, membership
from aicrun.node.custody import Custody
from aicrun.node.ending import submitted
from aicrun.node.ending.inquest import Inquest
from aicrun.node.ending.lasting import Lasting
from aicrun.node.output import Output
from aicrun.node.steps.shells import Shells
from aicrun.node.supervising import supervisor
from aicrun.node.supervising.senders import Senders
from aicrun.node.supervising.signalling import Signalling
from aicrun.node.upkeep import Upkeep
from aicrun.node.work import Work
from aicrun.records.lookout import Lookout
from aicrun.records.record import Record
from aicrun.records.store import Store
from aicrun.records.verdict import Verdict
from aicrun.runs import environment, processes, teardown, watch
from aicrun.runs.backstop import HUNG, Backstop, aside
from aicrun.runs.keeping import housekeeping
from aicrun.runs.signals import Signals
from aicrun.runs.world import World
from aicrun.schedulers.base import RUN_CANCELLED
from aicrun.settings import Settings

if TYPE_CHECKING:
    from aicrun.node.supervising.stalls import Stall

_PUBLISH_EVERY = 0.25
_SLOWEST_GLANCE = 3  # a cancel also comes as a signal, but not to a step or a rank


class Execution:
    """Finds the GPUs, puts them on file, checks them, runs the command, and tears down."""

    def __init__(self, work: Work, settings: Settings, parent: Record | None = None) -> None:
        self.work, self.settings = work, settings.anchored()
        step = [] if work.script else ci.step_processes()
        self.watch = watch.Watch(Clock(), Signals(), watch.death_of(step, "the CI step has ended"))
        self.senders = None if work.keep_job else Senders(self.watch.signals)
        self.ending: teardown.Teardown | None = None
        self.verdict: Verdict | None = None
        self.upkeep: Upkeep | None = None
        self.stall: Stall | None = None
        self._is_explained = False
        self.before_command: Callable[[Context], environment.Changes] = lambda context: {}  # once all is ready
        self.is_to_blame: Callable[[], bool] = lambda: True  # for its own failure
        self.silence_elsewhere: Callable[[], float] = lambda: math.inf  # on the run's other nodes, in seconds
        self.after_command: Callable[[Verdict], Verdict] = lambda verdict: verdict  # and before the teardown
        # It starts before the first look at the state directory, which may hang already.
        self.backstop = Backstop(self.watch, settings.grace, self.settings.path("state_dir"))
        self.backstop.give_up = _give_up_at_start
        self.backstop.timeout = settings.timeout
        self.backstop.may_speak = not work.script  # until there is a record, its words would land in the job's log
        self.backstop.start()
        self.above = None if work.script else contexts.inherited()
        self.parent = parent or Record.inherited()
        self.record = self._create_record(self.parent)
        self.world = World(self.settings, Store.of(self.record))
        self.custody = Custody(work, self.record, self.world, self.above)
        if work.script:
            messages.redirect(self.record.log_message)
            self.backstop.may_speak = True
        is_signalled = not (work.is_rank or work.role == "step")
        self.lookout = Lookout(self.record, self.watch.clock, _SLOWEST_GLANCE if is_signalled else 1)
        membership.listen(self.record, self.watch, self.lookout, holds_lease=self.record.nested and not self.above)
        self.output = Output()
        if work.streamed:
            self.watch.add_every(_PUBLISH_EVERY, self._publish)
        self.command = supervisor.Supervisor(self.record, self.watch)
        self.signalling = Signalling(self.command, self.backstop, stands_in=work.stands_in)
        above = self.above[0] if self.above else None
        self.inquest, self.lasting = Inquest(work, self.record, above), Lasting(work, self.record, above)
        self._received: int | None = None  # the signal that has ended the run
        self.backstop.first_aid, self.backstop.give_up = self._first_aid, self._give_up

    def run(self) -> Verdict:
        try:
            self.verdict = self._attempt()
            self.verdict = self._unless_output_is_lost(self.verdict)
        except watch.Ended as ended:
            self.verdict, self._received = ended.verdict, ended.signal
            self.backstop.end(self.verdict)
        self.verdict = self.after_command(self.verdict)
        self.backstop.stop_looking()
        first = signal.SIGTERM if self._received == RUN_CANCELLED else self._received
        self.verdict = self._conclude(self.verdict, first)
        shims.remove_spares()
        if first:
            self._cancel_own_job()
        self.backstop.stop()
        return self.verdict

    def exit_status(self, verdict: Verdict) -> int:
        return self.signalling.exit_status(verdict, self._received)

    def _cancel_own_job(self) -> None:
        """Cancel the job if the signal came from outside. One from the job's own script is meant for this exec only."""
        if self.senders and self.senders.has_outsider:
            self.custody.cancel_own_job()

    def _unless_output_is_lost(self, verdict: Verdict) -> Verdict:
        """Write out the rest of the command's output, and fail a run that would pass without all of it."""
        self.output.flush()
        self._publish()
        if not (loss := self.output.take_loss()):
            return verdict
        from aicrun.runs import judge

        if verdict.code:
            messages.warn(f"{loss}.")
        return judge.with_lost_results(verdict, loss)

    def _attempt(self) -> Verdict:
        try:
            return self._conduct()
        except watch.Ended:
            raise
        except Exception as error:
            trace.failure(error)
            self.watch.pause(0)  # a call that was cut short for a signal's sake is not the reason
            self.watch.check()
            return Verdict.of_error(error)

    def _create_record(self, parent: Record | None) -> Record:
        work = self.work
        if parent:
            membership.learn_secrets(parent.root)
        names = ci.name_run(work.stage, work.command, self.settings.leg)
        header = membership.new_header(work.command, names, work.role)
        if parent and work.script:
            return membership.join_as_script(parent, header, *work.script)
        if parent and parent.root.closing() is None:
            return membership.join_below(parent, header._replace(role="nested") if work.role == "bare" else header)
        return Store(self.settings.path("state_dir")).create(names.key, header)

    def _conduct(self) -> Verdict:
        work, settings, record = self.work, self.settings, self.record
        self.watch.check()
        if not self.above:
            teardown.sweep(self.world, besides=record)
        allocation, machine = self.custody.allocate(self.watch)
        outputs: list[int | None] = [None, None]
        if settings.stall_timeout or (work.streamed and not work.owns_log):
            outputs = self.output.divert(every_stream=settings.stall_timeout > 0)
        ports = self._reserve_ports()
        self.inquest.vendor = machine.vendor
        context, gates = self.custody.take_charge(allocation, self.output)
        if settings.check != "off" and not self.above and (unfit := self.inquest.check_gpus(context, self.watch.pause)):
            return unfit
        if work.serves_steps:
            self.inquest.share_readings()

        changes = environment.of_run(record, settings, in_image=work.image is not None) | ports
        if work.repo:
            from aicrun.ci import commit
            from aicrun.worktrees import worktree

            ref = work.ref or commit.for_repository(work.repo)
            tree = worktree.make(record, work.repo, ref, settings, self.watch.pause)
            changes |= tree.variables() | {"PWD": str(tree.checkout)}
            os.chdir(tree.checkout)  # a container command's files are found from here
        context = self.custody.choose_masks(context, machine, self.parent)
        changes |= environment.of_gpus(allocation, context.masking) | gates.configure(context)
        fence = self._get_ready(context, machine, changes)
        if not self.above:  # only now, or it could remove the very image that is wanted
            housekeeping.before_command(record, settings)
        changes |= self.before_command(context)
        supervisor.adopt_orphans()
        if limit := settings.timeout:  # it covers the start of the guard, for which an engine may keep us waiting
            self.watch.add_deadline(limit, f"the command ran for {text.duration(limit)}, its --timeout")
        self.custody.keep_watchdog()  # it serves the gate, and a checkout or a pull may have taken long
        fenced = fence(environment.changed(changes))
        self.lasting.detaches = fenced.detaches
        self.output.start_relays()
        self.watch.pause(0)
        self.watch.check()
        self.custody.note(started=True, session=os.getsid(0))
        env, start = environment.changed(changes | fenced.changes), os.readlink("/proc/self/cwd")
        is_client = not work.stands_in and os.path.basename(fenced.argv[0]) in ("docker", "podman")
        bystander = self.custody.watchdog if is_client else None
        self.command.start(fenced.argv, env, outputs, self.custody.hand_down_locks, bystander)
        os.chdir("/")
        self.upkeep = Upkeep(record, context, machine, gates, self.custody.watchdog, fenced.behind)
        self.upkeep.shells = Shells(record, env, start) if work.lets_shells_in and not self.above else None
        return self._await_command(self.upkeep)

    def _get_ready(self, context: Context, machine: Machine, changes: environment.Changes) -> fencing.Fencer:
        """Fetches the image if there is one. That does not count towards --timeout, but starting a guard does."""
        work, record, above = self.work, self.record, self.above
        if not (work.image or work.enters_box):
            return lambda env: fencing.fence(work, context, machine, record)
        from aicrun.node.imaging import staging

        if work.enters_box and above:
            return lambda env: staging.enter(work, above[0], context, machine, record, env)
        house = staging.fetch(work, context, record, changes["AICRUN_ARTIFACTS"] or "", self.watch.pause)
        return lambda env: staging.fence(work, house, context, machine, env)

    def _await_command(self, upkeep: Upkeep) -> Verdict:
        context = upkeep.context
        if self.settings.stall_timeout and not self.work.serves_steps:
            from aicrun.node.supervising.stalls import Stall

            self.stall = Stall(self.record, self.output, self.settings.stall_timeout, self.custody.spared)
            self.stall.elsewhere = self.silence_elsewhere
            self.watch.add(self.stall.check)
        self.watch.add(watch.on_file(upkeep.look_at_record))
        with self.signalling.while_command_runs():
            status = self.command.wait(upkeep.see_to, self.lookout)
        upkeep.finish()
        if number := self.signalling.fatal:
            return Verdict.signalled(number)
        if not status and signal.SIGTERM in self.command.passed_on:
            from aicrun.node import own_job

            if own_job.is_ending_unseen(context.allocation, self.settings):
                return Verdict.signalled(signal.SIGTERM)
        if clashes := list(upkeep.gates.clashes.values()):
            from aicrun.runs import judge

            return judge.with_clash(Verdict.of_command(status), clashes[0])
        return (None if status else self._what_it_has_left(context)) or Verdict.of_command(status)

    def _what_it_has_left(self, context: Context) -> Verdict | None:
        """For a command that has passed."""
        if self.work.role == "task":
            from aicrun.node.supervising import siblings

            siblings.await_others(lambda: processes.members(self.record, self.custody.spared()), self.pause_and_reap)
        return submitted.await_background(self.record, context, self.custody.spared(), self.pause_and_reap)

    def _reserve_ports(self) -> environment.Changes:
        if not self.settings.ports:
            return {}
        from aicrun.node import ports

        return ports.reserve(self.settings.ports)

    def _conclude(self, verdict: Verdict, first: int | None) -> Verdict:
        verdict = self.custody.placed(verdict)
        context, watchdog = self.custody.context, self.custody.watchdog
        lasting, was_warned = self.lasting, self.signalling.has_warned
        handed_over = lasting.leave_to_job(verdict, context, was_warned=was_warned) if context else []
        if watchdog and not handed_over and lasting.is_meant(verdict) and lasting.has_anything(self.custody.spared()):
            verdict = self.explained(verdict) if self.work.keeps else verdict
            if not self.custody.leave_to_allocation():
                with trace.ignoring(OSError):
                    self.record.write("verdict", verdict)
                if watchdog.hold():
                    return verdict

        # A script does not warn, since the run's session tries again and then does.
        keeping = teardown.Keeping(
            first or signal.SIGTERM, self.custody.spared(), warns=not self.work.script, handed_over=handed_over
        )
        if verdict.source == "command" and self.work.role == "bare" and not self.lasting.detaches:
            keeping = keeping._replace(names_running=True)
        ending = self.ending = teardown.Teardown(self.record, self.world, keeping)
        verdict = ending.run(verdict, functools.partial(self._complete, ending=ending, signalled=bool(first)))
        self.custody.stand_down(verdict, ending)
        return verdict

    def await_stragglers(self, seconds: float) -> None:
        """For at most that long: what the command has left running."""
        end = time.monotonic() + seconds
        while time.monotonic() < end and (left := processes.members(self.record, self.custody.spared())):
            from aicrun.containers.guards import guard

            if all(map(guard.is_client, left)):
                return
            self.watch.clock.sleep(0.02)
            self.command.reap()

    def pause_and_reap(self, seconds: float) -> None:
        self.command.reap()
        self.watch.pause(seconds)

    def _first_aid(self) -> None:
        """From the backstop's thread, so with no use of the record. The teardown or the guard ends containers."""
        if self.custody.context and self.command.started and not (self.ending and self.ending.is_stopping):
            from aicrun.containers.guards import guard

            spared = self.custody.spared()
            spared += filter(guard.is_client, processes.members(self.record, spared))
            processes.end(self.record, self.settings.grace, spared, signal.SIGTERM)

    def _give_up(self, why: Verdict) -> NoReturn:
        verdict = self.verdict or why
        if self.custody.watchdog:
            self.custody.watchdog.finish(verdict)
        aside(lambda: messages.error(verdict.reason, HUNG), 0.5)
        if verdict.source == "cancel" and self.custody.context and not self.record.nested:
            aside(self._cancel_own_job, 0.5)
        os._exit(verdict.code)

    def explained(self, verdict: Verdict) -> Verdict:
        """With the command's last words in the log, and why it may have failed. That is looked into only once."""
        verdict = self._unless_output_is_lost(verdict)
        if self._is_explained:
            return verdict
        self._is_explained = True
        is_telling = not self.signalling.has_warned and (not verdict.code or self.is_to_blame())
        return self.inquest.hold(verdict, self.custody.context, self.output.files, is_telling=is_telling)

    def note_end_of_output(self) -> None:
        if self.custody.progress.output:
            self.custody.note(output_end=self.output.files[0].size)

    def _complete(self, verdict: Verdict, ending: teardown.Teardown, *, signalled: bool) -> Verdict:
        """Now that the command is gone."""
        if self.command.started and verdict.source not in ("command", "scheduler"):
            from aicrun.runs import judge

            verdict = judge.with_status(verdict, self.command.reap(), signalled=signalled)
        verdict = self.explained(verdict)
        with ending.step():
            if not (verdict.code or self.record.nested):
                submitted.tell_of_jobs_left(self.record)
            self.note_end_of_output()
        return verdict

    def _publish(self) -> None:
        if self.output.publish() and self.work.streamed:
            self.record.announce()


def _give_up_at_start(why: Verdict) -> NoReturn:
    """The record could not even be made, so nothing is held."""
    aside(lambda: messages.error(why.reason, HUNG), 0.5)
    os._exit(why.code)
