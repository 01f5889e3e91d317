"""What `submit` and `run` share: make the plan, attach to the run, and pass a cancel on."""

import os
import signal
import threading
import time
from pathlib import Path
from typing import Any, Literal, NoReturn

from aicrun import messages, programs, secrets, settings, trace
from aicrun.ci import github, ledger
from aicrun.ci import runner as ci
from aicrun.cli import flags, viewer
from aicrun.clock import Clock
from aicrun.errors import AicrunError, UsageError
from aicrun.head import collect as collecting
from aicrun.head.frames import Subscription
from aicrun.records import files
from aicrun.records.verdict import Verdict
from aicrun.runs import signals, watch
from aicrun.runs.backstop import HUNG, Backstop, aside
from aicrun.runs.plan import Plan
from aicrun.runs.signals import Signals

CI_LEASE = 120


def start(
    kind: Literal["submit", "run"],
    cmd: tuple[str, ...],
    options: tuple[str, ...],
    repo: str,
    ref: str,
    stage: str,
    env: tuple[str, ...],
    collect: tuple[str, ...],
    collect_to: str,
    detach: bool,
    ignore_job_failures: bool = False,
    **rest: Any,
) -> int:
    repo = flags.repository(repo, ref)
    collecting.validate(collect)
    chosen = settings.chosen(rest)
    mine = settings.Settings(**chosen)
    names = ci.name_run(stage, cmd, mine.leg)
    plan = Plan(kind, files.new_token(), names, cmd, options, repo, ref, collect, _values(env), detach=detach)
    plan = plan._replace(lease=0 if detach else _lease(mine), command_decides=ignore_job_failures)

    ending = watch.Watch(Clock(), Signals(), watch.death_of(ci.step_processes(), "the CI step has ended"))
    if not detach:
        ledger.add(
            ledger.Entry(names.key, plan.token, chosen if mine.host else mine.anchored()._asdict() | {"lease": 0})
        )
    view, attendant = viewer.Viewer(Path(collect_to), starts=True), None
    backstop = None if mine.host else _backstop(ending, mine)  # the agent on a head node has its own
    try:
        request = Subscription(names.key, plan, wants_files=bool(collect))
        attendant = _Attendant(viewer.attach(request, chosen, backstop), ending, plan.lease)
        verdict = view.show(attendant.attachment, attendant.output_closed)
        ledger.strike(plan.token)
    except (AicrunError, OSError) as error:
        trace.failure(error)
        verdict = (attendant and attendant.cancelled) or Verdict.of_error(error)
        if attendant and attendant.cancelled:
            messages.warn(str(error))
    if backstop:
        backstop.stop()
    if verdict is None and not detach:
        verdict = Verdict.infrastructure("aicrun", "the run has ended, but its verdict could not be written down")
    if verdict is None:
        print(view.key)
        where = f"--host {mine.host} " if mine.host else ""
        messages.note(f"to follow it: aicrun logs -f {where}{view.key}")
        return 0
    if verdict.code:
        messages.error(*verdict.explain())
    github.conclude(view.key or names.key, verdict)
    return signals.as_shells_expect(verdict.code) if attendant and attendant.cancelled else verdict.code


def _backstop(ending: watch.Watch, mine: settings.Settings) -> Backstop:
    def give_up(verdict: Verdict) -> NoReturn:
        aside(lambda: messages.error(verdict.reason, HUNG), 0.5)
        os._exit(verdict.code)

    backstop = Backstop(ending, mine.grace, mine.path("state_dir"))
    backstop.give_up, backstop.timeout = give_up, mine.timeout
    backstop.start()
    backstop.stop_looking()  # that watch is the attendant's to check
    return backstop


def _lease(mine: settings.Settings) -> float:
    """A runner on the head node itself is watched directly, but it may go down together with the session."""
    if ci.on_runner():
        return CI_LEASE if mine.lease < 0 else mine.lease
    return max(mine.lease, 0) if mine.host else 0


def _values(names: tuple[str, ...]) -> dict[str, str]:
    values = {}
    for name in names:
        if "=" in name:
            raise UsageError("--env takes a name, so that the value stays out of argument lists. Export it first.")
        if (value := secrets.variable(name)) is None:
            raise UsageError(f"--env {name}: there is no such variable here.")
        values[name] = value
    secrets.hide(values.values())
    return values


class _Attendant:
    """Watches from a thread of its own, since the main one may be stuck writing the log to a full pipe.

    What it writes is written aside, so that no file system can make it deaf.
    """

    def __init__(self, attachment: viewer.Attached, ending: watch.Watch, lease: float) -> None:
        self.attachment, self.ending = attachment, ending
        self.interval = min(1, lease / 4) or 1
        self.cancelled: Verdict | None = None
        self._cancelled_at = 0.0
        threading.Thread(target=self._watch, daemon=True).start()

    def output_closed(self) -> None:
        self._cancel(Verdict.cancelled("nobody reads the output any more", signal.SIGPIPE))

    def _watch(self) -> None:
        renewed, renewal = time.monotonic(), None
        while True:
            try:
                self.ending.pause(0.1)
            except watch.Ended as ended:
                self.ending.conditions.clear()
                # The same cancel often comes twice at once: to the process, and to its group.
                if self.cancelled and time.monotonic() - self._cancelled_at > 1:
                    messages.note("not waiting for the teardown, which goes on")
                    programs.leave(signals.as_shells_expect(self.cancelled.code))
                self._cancel(ended.verdict)
            if time.monotonic() - renewed >= self.interval:
                renewed = time.monotonic()
                if not (renewal and renewal.is_alive()):
                    renewal = aside(self.attachment.renew)

    def _cancel(self, verdict: Verdict) -> None:
        if not self.cancelled:
            self.cancelled, self._cancelled_at = verdict, time.monotonic()
            aside(lambda: self.attachment.cancel(verdict))
