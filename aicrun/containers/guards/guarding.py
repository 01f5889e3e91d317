"""Seeing to it that each engine which an exec uses is on file and has a guard, at first and after any loss."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

from aicrun import locks, trace
from aicrun.containers import labels, removal
from aicrun.containers.context import Context, EngineUse, Unguarded
from aicrun.containers.engine import Engine
from aicrun.containers.guards import guard
from aicrun.errors import AicrunError, Refusal, describe
from aicrun.records import files
from aicrun.records.identity import Process
from aicrun.records.record import Record
from aicrun.waiting import Wait

_SLOWEST_TRY, _TRIES_BEFORE_WARNING = 5, 4
_COARSEST_STAMP = 2  # so many seconds of writes may all give a folder the same time


class Guards:
    """One exec's, for whichever of its processes needs them: a shim before a create, or the watchdog."""

    def __init__(self, record: Record, context: Context) -> None:
        self.record, self.context = record, context
        self._known: dict[str, EngineUse] = {}  # so that a guard is replaced even if the record cannot be read
        self._failures, self._next_try = 0, 0.0
        self._stamp, self._settled_at, self._read_at = 0, 0.0, 0.0

    def ensure(self, engine: Engine, *, networks: bool, on_unguarded: Callable[[AicrunError], None]) -> EngineUse:
        """Put the engine on file, start its guard if it needs one, and return what is on file."""
        with self._turn() as lifeline:
            known = self._on_file(engine.name)
            use = known or EngineUse(engine, label=labels.selector(self.context.labels))
            use = use._replace(networks=networks or use.networks)
            if use != known:
                self._file(use)
            try:
                if known is None:
                    with removal.reaping_meanwhile(engine, self.context.settings):
                        self._start_first(use, lifeline)
                elif _is_lost(use):
                    self._replace(use, lifeline)
            except AicrunError as error:
                on_unguarded(error)
            return self._known.get(engine.name, use)

    def replace_lost(self) -> None:
        """The engine may be down for a while, so a failure only means another try."""
        with trace.ignoring(OSError, AicrunError):
            self._learn_of_engines()
        for name, use in list(self._known.items()):
            if _is_lost(use) and time.monotonic() >= self._next_try:
                try:
                    self._take_turn_to_replace(name)
                    self._failures = 0
                except (OSError, AicrunError) as error:
                    self._note_failure(error)

    def _learn_of_engines(self) -> None:
        """Only this host writes there, so the folder's time is right without a call to the file server."""
        folder = self.record.path / "engines"
        stamp, now = folder.stat().st_mtime_ns, time.monotonic()
        if stamp != self._stamp:
            self._stamp, self._settled_at = stamp, now + _COARSEST_STAMP
        elif self._read_at > self._settled_at:
            return
        for name in (name.removesuffix(".json") for name in files.names(folder)):
            if not (name in self._known and self._known[name].guarded) and (use := self._on_file(name)):
                self._known[name] = use
        self._read_at = now

    def _take_turn_to_replace(self, name: str) -> None:
        with self._turn() as lifeline:
            with trace.ignoring(OSError):
                self._known[name] = self._on_file(name) or self._known[name]  # a shim may have been quicker
            if _is_lost(self._known[name]):
                self._replace(self._known[name], lifeline)

    def _note_failure(self, error: Exception) -> None:
        self._failures += 1
        self._next_try = time.monotonic() + min(self._failures / 2, _SLOWEST_TRY)
        if self._failures == _TRIES_BEFORE_WARNING:
            with trace.ignoring(OSError):
                self.record.write("unguarded", Unguarded(describe(error)))

    def _start_first(self, use: EngineUse, lifeline: int) -> None:
        is_service = use.engine.kind == "docker" or use.engine in [gate.engine for gate in self.context.gates]
        if is_service and self.context.settings.guard:
            self._file(use._replace(guard=guard.start(use.engine, self.context.labels, lifeline), guarded=True))

    def _replace(self, use: EngineUse, lifeline: int) -> None:
        """The old one may live on without its client, and serves until the new one is ready."""
        engine = use.engine
        earlier = engine.ids(f"{labels.GUARD}={self.context.labels[labels.EXEC]}")
        keepers = {labels.PROCESSES: " ".join(map(str, [self.record.header.creator, *self._watchdogs()]))}
        client = guard.start(engine, self.context.labels | keepers, lifeline, suffix=f"-{os.urandom(2).hex()}")
        trace.event("replaced the guard on", engine.kind)
        with trace.ignoring(OSError):
            self._file(use._replace(guard=client))
        engine.remove(earlier)

    def _watchdogs(self) -> list[Process]:
        with trace.ignoring(OSError):
            return list(filter(None, [self.record.watchdog()]))
        return labels.keepers(self.context.labels)

    def _on_file(self, name: str) -> EngineUse | None:
        return self.record.try_read(f"engines/{name}", EngineUse)

    def _file(self, use: EngineUse) -> None:
        self._known[use.engine.name] = use
        self.record.write(f"engines/{use.engine.name}", use)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[int]:
        """Gives a read end of the lifeline.

        `make -j` brings many shims at once, and only one may start a guard. So they take turns by locking the pipe.
        """
        with contextlib.ExitStack() as opened:
            try:
                lifeline, turn = (opened.enter_context(open(self.context.lifeline, "rb")) for _ in range(2))
            except OSError:
                raise Refusal("the exec that this command belongs to has ended.") from None
            locks.take(turn.fileno(), Wait("another command to start the guard", 3 * guard.START_TIMEOUT))
            yield lifeline.fileno()


def _is_lost(use: EngineUse) -> bool:
    """Its client ends with it, and with the daemon."""
    return use.guarded and not (use.guard and use.guard.alive())
