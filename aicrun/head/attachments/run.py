"""A client's hold on a run, on the head node: start or find it, stream it, cancel it."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from aicrun import fs, secrets, text
from aicrun.errors import UsageError, describe
from aicrun.head import spawn
from aicrun.head.attachments import frames, results
from aicrun.head.attachments.frames import STREAMS, Frame, Subscription
from aicrun.head.steps import holding
from aicrun.head.tail import Tail
from aicrun.records import lifecycle, nfs
from aicrun.records.changes import ChangeDetector
from aicrun.records.identity import Process, this_host
from aicrun.records.record import RECORD_VARIABLE, Header, Record
from aicrun.records.store import Store
from aicrun.records.verdict import Verdict
from aicrun.runs.lease import Renewal
from aicrun.runs.plan import Plan
from aicrun.runs.watch import Failsafe
from aicrun.runs.world import World
from aicrun.worktrees import arrival

_SLOWEST_GLANCE = 1.5
_WRITE_PATIENCE = 1
_CHECK_HERE, _CHECK_ELSEWHERE = 0.25, 2  # a keeper on another host is judged by files, which costs more


class Attachment:
    """It keeps nothing of its own, so any number may follow one run, and each may come and go."""

    def __init__(
        self, request: Subscription, world: World, *, local: bool = False, failsafe: Failsafe | None = None
    ) -> None:
        self.request, self.plan, self.clock = request, request.plan, world.clock
        store, settings = world.store, world.settings
        self.failsafe = failsafe or Failsafe(None, settings.grace, store.path)
        self.failsafe.add_last_aid(self._signal_session)  # the run must not go on once its client is told of its end
        self._session: Process | None = None
        self._owes_signal = False
        self._running: set[Path] = set()
        self._received: set[str] = set()
        self._stdin: int | None = subprocess.DEVNULL
        if plan := request.plan:
            attended = local and not plan.detach and plan.kind != "alloc"
            self.plan = plan._replace(
                settings=settings.anchored(), cwd=_cwd(), client=Process.current() if attended else None
            )
            self.plan = self.plan._replace(within=os.environ.get(RECORD_VARIABLE, ""))
            self._stdin = None if attended and plan.kind == "run" else subprocess.DEVNULL
            self.record = create(store, plan)
        else:
            self.record = store.open(request.key)
        self._arrival = arrival.Arrival(self.record)
        self._renewal = Renewal(self.record, plan.lease if plan else 0, self.clock)
        if request.renews:
            self._renewal = Renewal.of_run(self.record, self.clock)
        if request.cancel:
            self.cancel(request.cancel)

    def cancel(self, verdict: Verdict) -> None:
        """A disk that is full or hangs must not keep a job alive, so the session then gets a signal."""
        self.failsafe.end(verdict)
        call_off = self.clock.alarm(_WRITE_PATIENCE, self._signal_session)
        try:
            if not self.record.cancel(verdict):
                self._signal_session()  # it is tearing down already, and should hurry
        except OSError:
            self._signal_session()
        finally:
            call_off()

    def _signal_session(self) -> None:
        self._owes_signal = self._session is None
        if self._session:
            self._session.signal(spawn.CANCEL)

    def renew(self) -> None:
        self._renewal.renew()

    def feed(self, kind: str, data: bytes) -> bool:
        """Take a receipt, or a part of the tree of --send."""
        if kind == "received":
            self._received.add(data.decode())
            return True
        try:
            self._arrival.add(data)
        except OSError as error:
            self.cancel(Verdict.infrastructure("aicrun", f"the tree of --send cannot be stored: {describe(error)}"))
        return True

    def frames(self) -> Iterator[Frame]:
        return frames.reporting_trouble(self._frames())

    def _frames(self) -> Iterator[Frame]:
        record = self.record
        self._keep_alive()
        yield frames.of_json("run", {"key": record.key, "path": str(record.path)})
        if self.plan and self.plan.sends and not (nfs.exists(arrival.parcel_of(record)) or record.sentinel()):
            yield "want", b""
        detector = ChangeDetector(record, self.clock, _SLOWEST_GLANCE)
        # On a file server a look at every write is not worth its calls, and a log that grows is announced anyway.
        with detector.listening(contents=not fs.mount_of(record.path).may_be_remote):
            yield from self._streams(detector)
        yield from self._outcome()

    def _streams(self, detector: ChangeDetector) -> Iterator[Frame]:
        record, request = self.record, self.request
        tails = {name: Tail(record.path / name, (request.offsets or {}).get(name, 0)) for name in STREAMS}
        due = self.clock.now() + _CHECK_HERE
        while True:
            with nfs.tick():
                over = record.closing() is not None or self._is_detached() or not request.follow
                over = over or self._is_left_to_itself()
            if not over and self.clock.now() > due:
                over = not self._keep_alive()
                due = self.clock.now() + (_CHECK_HERE if self._keeper.host == this_host() else _CHECK_ELSEWHERE)
            for name, tail in tails.items():
                yield from ((name, chunk) for chunk in tail.read(finished=over))
            if over:
                return
            is_held_back = any(tail.holds_back for tail in tails.values())
            while True:
                yield "idle", b""
                detector.rest()
                if detector.is_due() or is_held_back or self._keeper.alive() is False:
                    break

    @property
    def _keeper(self) -> Process:
        return self._session or self.record.header.creator

    def _outcome(self) -> Iterator[Frame]:
        record, is_over = self.record, self.record.closing() is not None
        is_kept = not is_over and record.header.kind != "exec" and record.marked("holding")
        if self.request.wants_files and (is_over or is_kept):
            yield from results.collected(record)
            if not self.plan and record.marked("uncollected"):  # the run's own client has that from the verdict
                yield frames.of_json("missing", "the run could not put all of them aside, and has said where they are")
        if is_over:
            yield from results.kept_worktrees(record)
        if self.plan and self.plan.ci:
            yield from self._written()
        if self.request.wants_folders:
            yield from results.folders(record)
        verdict = record.verdict() if is_over or is_kept or record.header.kind == "exec" else None
        yield frames.of_json("end", {"verdict": verdict, "kept": is_kept})

    def _written(self) -> Iterator[Frame]:
        """Yield what the commands of the last attempt have put in the CI step's files."""
        replaced = self.record.attempt().replaced
        for script in self.record.scripts():
            if script.header.parent in replaced:
                script.remove_secret("written")
            else:
                yield from results.written(script, self._received, self.clock)

    def _is_left_to_itself(self) -> bool:
        """An allocation that is ready, or a job that is kept after its verdict, goes on without its client."""
        kind = self.record.header.kind
        if kind == "alloc" and self.plan:
            return holding.server_of(self.record) is not None and not self.record.sentinel()
        return kind == "submit" and self.record.marked("holding")

    def _is_detached(self) -> bool:
        """--detach returns once the scheduler has the job, so that a rejection is still seen."""
        if not (self.plan and self.plan.detach) or self.record.sentinel():
            return False
        return any(submission.job.id for submission in self.record.submissions())

    def _keep_alive(self) -> bool:
        """False if nobody will ever finish this record."""
        if self.record.header.kind == "exec":
            facts = lifecycle.observe(self.record)
            return not (facts.is_orphaned or facts.verdict)
        if self.request.follow:
            if not (self._session and self._session.alive()):
                spawn.ensure(self.record, self.plan, stdin=self._stdin)
                self._session = terms[-1].process() if (terms := self.record.terms()) else None
            if self._owes_signal:
                self._signal_session()
            self._note_deadline()
        return True

    def _note_deadline(self) -> None:
        """The run keeps its own time limit. This is for when a file system hangs and hides that from us."""
        if not (self.plan and (limit := self.plan.settings.timeout)):
            return
        verdict = Verdict.timed_out(f"the run's --timeout of {text.duration(limit)} has passed")
        if self.plan.kind == "run":  # its limit counts from the start
            running = {self.record.path}
        else:
            running = {one.path for one in self.record.latest_scripts() if one.progress().started and not one.closing()}
        if running - self._running:
            self.failsafe.set_limit(self.clock.now() + limit, verdict)
        elif not running:
            self.failsafe.clear_limit()
        self._running = running


def create(store: Store, plan: Plan) -> Record:
    names = plan.names
    secrets.hide((plan.env or {}).values())
    command = secrets.command_without(plan.command)
    run = Header(
        plan.kind, plan.token, command, os.getuid(), Process.current(), names.stage, names.url, names.artifacts
    )
    return store.create(names.key, run)


def _cwd() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise UsageError("the working directory has been deleted, so nothing can be started in it.") from None
