"""A client's hold on one step, on the head node: order it, stream it, cancel it."""

from collections.abc import Iterator

from aicrun import trace
from aicrun.errors import REFUSED, AicrunError, Refusal, UsageError
from aicrun.head.attachments import frames, results
from aicrun.head.attachments.frames import STREAMS, Frame, Subscription
from aicrun.head.steps.host import Host
from aicrun.head.tail import Tail
from aicrun.records import nfs
from aicrun.records.changes import ChangeDetector
from aicrun.records.verdict import Verdict
from aicrun.runs import judge
from aicrun.runs.lease import Renewal
from aicrun.runs.steps import StepFolder, StepResult
from aicrun.runs.watch import Failsafe
from aicrun.runs.world import World
from aicrun.waiting import Wait

_QUICK, _SLOW, _QUICK_FOR = 0.005, 0.06, 2
_CHECK_EVERY = 1
_CLAIM_PATIENCE = 90  # beyond the time for which a file system may hide a new name


class StepAttachment:
    """Like an Attachment, it keeps nothing of its own."""

    def __init__(self, request: Subscription, world: World, *, failsafe: Failsafe | None = None) -> None:
        assert request.step
        self.request, self.order, self.clock = request, request.step, world.clock
        self.failsafe = failsafe or Failsafe(None, world.settings.grace, world.store.path)
        self.root = world.store.open(request.key)
        if not self.root.is_own():
            raise Refusal(f"run {self.root.key} is another user's.")
        if self.root.header.kind != "alloc" and not self.order.is_shell:
            raise UsageError(f"run {self.root.key} is no allocation. `aicrun alloc` makes one that takes steps.")
        self.host, self.step = Host(self.root, world.clock), StepFolder(self.root, self.order.token)
        self._unclaimed: Wait | None = None
        self._received: set[str] = set()
        self._is_given, self._stirred = False, self.clock.now()
        self._has_ended = self._is_over = False
        self._renewals = [Renewal(self.step, self.order.lease, self.clock)]
        if self.root.header.kind == "alloc":
            self._renewals.append(Renewal.of_run(self.root, self.clock))
        self.step.create()
        if self.order.is_shell:
            self.step.mark("shell")
        if request.cancel:
            self.cancel(request.cancel)

    def cancel(self, verdict: Verdict) -> None:
        """If that cannot be written, the step's lease ends it."""
        self.failsafe.end(verdict)
        with trace.ignoring(OSError):
            self.step.cancel(verdict)

    def renew(self) -> None:
        for renewal in self._renewals:
            renewal.renew()

    def feed(self, kind: str, data: bytes) -> bool:
        self._stirred = self.clock.now()
        if kind == "received":
            self._received.add(data.decode())
        elif not self._is_over:
            with trace.ignoring(OSError):  # the node notices the gap
                self.step.put_input(kind, data)
        return True

    def frames(self) -> Iterator[Frame]:
        detector = ChangeDetector(self.root, self.clock)
        with detector.listening():
            yield from frames.reporting_trouble(self._frames(detector))

    def _frames(self, detector: ChangeDetector) -> Iterator[Frame]:
        offsets = self.request.offsets or {}
        tails = {name: Tail(self.step.path / name, offsets.get(name, 0)) for name in STREAMS}
        yield frames.of_json("run", {"key": self.root.key, "path": str(self.step.path)})
        due, queued = self.clock.now() + _CHECK_EVERY, Wait(f"the job of run {self.root.key} to start")
        while True:
            was_given = self._is_given
            with nfs.tick():
                result = self._advance(queued)
            if self._is_given and not was_given:
                yield "started", b""
            for name, tail in tails.items():
                for chunk in tail.read(finished=result is not None):
                    self._stirred = self.clock.now()
                    yield name, chunk
            if result:
                break
            if self.clock.now() > due:
                self._keep_session()
                due = self.clock.now() + _CHECK_EVERY
            yield from self._rest(detector, is_held_back=any(tail.holds_back for tail in tails.values()))
        self._is_over = True
        yield from self._belongings()
        yield frames.of_json("end", {"verdict": result.verdict})

    def _rest(self, detector: ChangeDetector, *, is_held_back: bool) -> Iterator[Frame]:
        """Somebody waits for a step's first moments and its last, and for every key in a shell."""
        yield "idle", b""
        if self.clock.now() - self._stirred < _QUICK_FOR:
            self.clock.sleep(_QUICK)
        elif self.order.is_shell or self._has_ended or is_held_back:
            self.clock.sleep(_SLOW)
        else:
            while not detector.is_due():
                detector.rest()
                yield "idle", b""

    def _advance(self, queued: Wait) -> StepResult | None:
        """The result, once there is one."""
        if self.host.record is None and (host := self.host.find(self.step.host_token())):
            self.step.request(host)
            self._unclaimed = Wait(f"the job of run {self.root.key} to take the step", _CLAIM_PATIENCE)
        if self.host.record is None:
            queued.tick()
        elif not self._is_given:
            self._is_given = self.step.give(self.order)
            if self._unclaimed and not self._is_given:
                self._unclaimed.tick()
        own = self.step.result()
        self._has_ended = own is not None
        return self._judged(own)

    def _judged(self, own: StepResult | None) -> StepResult | None:
        """A step that went with its job gets the job's reason, which the session may need a moment to learn."""
        cancelled, end = self.step.cancellation(), self.host.end()
        if own and cancelled:
            return own
        if own and not judge.may_be_collateral(own.verdict) and (own.verdict.source == "command" or not end):
            return own
        if cancelled and not self.step.is_claimed():  # whoever claims it now finds the cancel
            return StepResult(cancelled)
        if end is None:
            return own if own and self.host.lives_on() else None
        if own or not self._is_given or self.host.has_stopped_steps():
            if end.code == REFUSED and self.root.cancellation():  # as for using another job's GPU: no retry mends it
                return StepResult(end)
            what = "the allocation" if self.root.header.kind == "alloc" else f"run {self.root.key}"
            return StepResult(cancelled or judge.of_lost_step(end, what))
        return None

    def _keep_session(self) -> None:
        """Only a session can tell that the job is lost."""
        if self.root.header.kind != "exec":
            from aicrun.head import spawn

            try:
                spawn.ensure(self.root, None)
            except AicrunError:
                if self.host.record is None:  # so no job will ever take the step
                    raise

    def _belongings(self) -> Iterator[Frame]:
        self.step.remove_secret("order")  # the node may never have read it
        if self.order.reads:
            self.step.drop_traffic()
        if self.order.ci:
            yield from results.written(self.step, self._received, self.clock)
        if self.order.collect and self._is_given:
            yield from results.collected_now(self.root, self.order.collect)
        if self.request.wants_folders:
            yield from results.folders(self.root, depth=2)
