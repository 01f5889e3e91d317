"""The job's side of --sync: a step's process fetches the runner's changes before its command, and returns the job's."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from aicrun import locks, messages, text, trace, waiting
from aicrun.clock import Clock, Timer
from aicrun.containers.context import Context
from aicrun.containers.engine import Engine
from aicrun.errors import AicrunError, Unreachable, UsageError, describe
from aicrun.records import files
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.runs import judge, watch
from aicrun.runs.lease import Lease
from aicrun.runs.plan import Plan
from aicrun.runs.steps import Order, StepFolder
from aicrun.worktrees import archive, reclaiming, transfer, venvs, worktree
from aicrun.worktrees.sync import index as indexes
from aicrun.worktrees.sync import rules as ruling
from aicrun.worktrees.sync.index import Changes
from aicrun.worktrees.sync.rules import TEMP, TREE, Rules
from aicrun.worktrees.sync.side import Side
from aicrun.worktrees.transfer import Note, Receipt

_CHECK_EVERY = 0.1
_AFTER_CANCEL = 5  # GitHub kills a step's client 7.5 s after its first signal


def around(work: Callable[[], Verdict], order: Order, step: StepFolder, root: Record, context: Context) -> Verdict:
    """Do a step's work between two transfers, if its allocation has --sync, and return its verdict."""
    plan = None if order.is_shell else root.read("plan", Plan)
    if not (plan and plan.sync):
        if order.sync_limit is not None:
            raise UsageError("--sync-limit is for an allocation with --sync.")
        return work()
    if not order.syncs:
        raise UsageError(
            f"this allocation mirrors {plan.sync.folder}, so its steps must start where `alloc` did.",
            "That is the same user and machine, and in CI the same job. `aicrun shell` gets in from anywhere.",
            "For steps from elsewhere, give `alloc` --repo or --send.",
        )
    places = {TREE: plan.sync, TEMP: plan.sync_temp}
    syncs = [_Sync(place, rules, order, step, root, context) for place, rules in places.items() if rules]
    for sync in syncs:
        sync.fetch()
    verdict = work()
    cancelled = verdict if verdict.source == "cancel" else step.cancellation()
    hurry = (time.monotonic() + _AFTER_CANCEL, cancelled) if cancelled else None
    for sync in syncs:
        try:
            sync.send_back(hurry)
        except watch.Ended as ended:
            later = "" if root.sentinel() else " The next step brings it."
            messages.warn(f"what the step has changed may not have reached the runner.{later}")
            return verdict if verdict.code else ended.verdict
        except (AicrunError, OSError) as error:
            if verdict.code:
                messages.warn(describe(error))
            verdict = judge.with_lost_results(verdict, describe(error))
    return verdict


class _Sync:
    """One step's transfers of one folder. side.py has what is said in them."""

    def __init__(
        self, place: str, rules: Rules, order: Order, step: StepFolder, root: Record, context: Context
    ) -> None:
        tree = worktree.of(root)
        assert tree
        self._rules, self._order, self._step, self._root = rules, order, step, root
        self._tree, self._place, self._folder = tree, place, tree.sync_folder / place
        self._top = tree.checkout if place == TREE else worktree.scratch_of(root)
        self._has_other_nodes = context.allocation.node_count > 1
        self._lease = Lease(step, order.lease, Clock()) if order.lease else None
        self._timeout = math.inf if order.lease else context.settings.reconnect_timeout or math.inf
        self._checks = Timer(_CHECK_EVERY, Clock(), first=0)
        self._hurry: tuple[float, Verdict] | None = None
        self._asked = 0

    def fetch(self) -> None:
        """Merge the runner's changes."""
        with self._side() as side:
            if self._place == TEMP and not self._folder.exists():
                self._top.mkdir(exist_ok=True)
                side.start()
            if self._has_vanished(side):
                messages.warn(f"{self._top} had vanished, and is made anew from {self._rules.folder}.")
            if has_changed := self._ask(side, Note(wants_changes=True)).id:
                _raise_troubles(side.receipt, "the step has not run, since the job differs from the runner:")
            if self._place == TREE and (has_changed or not self._root.marked("relocated")):
                venvs.relocate(self._tree, side.index.entries)
                self._root.mark("relocated")
        if self._place == TREE:
            os.chdir(self._top)  # it may be new

    def send_back(self, hurry: tuple[float, Verdict] | None) -> None:
        """Have the runner merge the job's changes. After a cancel, `hurry` says when to give up, and why."""
        self._hurry = hurry
        with self._side() as side:
            if self._has_vanished(side):
                raise Unreachable(f"{self._top} has vanished.", f"{self._rules.folder} is left as it was.")
            follows = self._ask(side, Note()).receipt.id
            changes = side.scan(opens=self._has_other_nodes or len(self._root.submission_tokens()) > 1)
            self._hold_back(side, changes)
            answer = self._ask(side, Note(follows=follows), changes) if changes.changed or changes.removed else None
            if lines := side.newly_unreadable(changes):
                messages.warn("--sync cannot read these, so they stay on the cluster:", *lines)
            if answer and answer.receipt.id != follows:
                _raise_troubles(answer.receipt, f"{self._rules.folder} differs from what the step has left:")

    def _hold_back(self, side: Side, changes: Changes) -> None:
        """Take the new files beyond the limit out of the changes. They stay until a step names a limit of its own."""
        path, asked = side.folder / "held", self._order.sync_limit
        entries = side.index.entries
        new = {name: size for name, size in changes.changed.items() if name not in entries and ruling.may_stay(name)}
        removed = [entries[name].size for name in changes.removed]
        before = indexes.load(path) or {}
        held = {name: size for name, size in before.items() if new.get(name) == size and asked is None}
        limit = self._rules.limit if asked is None else asked
        sizes = {name: size for name, size in new.items() if name not in held}
        if over := ruling.over_limit(sizes, limit, removed) if limit else {}:
            largest = [f"{name} ({text.size(size)})" for name, size in reversed(over.items())]
            messages.warn(
                f"a step brings back {text.size(limit)} of new files. These stay on the cluster, for later steps:",
                *text.first_few(largest),
                f"To fetch them: aicrun step --in {self._root.key} --sync-limit 0 -- true",
                "`alloc --sync-limit SIZE` sets another limit, and `alloc --no-sync PATTERN` leaves files there.",
            )
        if (held := held | over) != before:
            indexes.store(path, held)
        for name in held:
            del changes.changed[name]

    def _ask(self, side: Side, note: Note, changes: Changes | None = None) -> Note:
        """Send an archive to the runner, receive its answer, and return the note of that."""
        self._asked += 1
        unconfirmed = side.unconfirmed()
        name = f"{self._step.path.name}-{self._place}-{self._asked}"
        upload = transfer.Upload(self._root, name + transfer.QUESTION)

        def store(part: bytes, is_last: bool) -> None:
            self._tick()
            upload.add(part, is_last)  # it drops all once the run is ending, when a teardown may be removing files

        try:
            writer = archive.Writer(store)
            token = side.pack(changes, writer) if changes else ""
            writer.close(note._replace(id=token, receipt=side.receipt).encode())
            with open(
                transfer.await_upload(self._root, name + transfer.ANSWER, self._pause, self._timeout), "rb"
            ) as file:
                answer = side.receive(file)
        finally:
            upload.discard()
            for path in transfer.paths(self._root, f"{name}."):
                path.unlink(missing_ok=True)
        if answer.receipt.id == unconfirmed and answer.receipt.troubles:  # the step that sent them was cut short
            messages.warn("of an earlier step's changes:", *text.first_few(answer.receipt.troubles))
        if token and answer.receipt.id != token:
            raise Unreachable("the runner has not taken the step's changes. They come with the next step.")
        return answer

    @contextlib.contextmanager
    def _side(self) -> Iterator[Side]:
        with locks.acquire(f"sync {self._folder}", waiting.Wait("another step's files"), self._pause):
            yield Side(str(self._top), self._folder, self._rules, tick=self._tick, reclaim=_reclaim)

    @staticmethod
    def _has_vanished(side: Side) -> bool:
        """Return whether the checkout itself is gone, and if so start anew. That is no removal of all its files."""
        if os.path.islink(side.top) or os.path.isfile(side.top):
            os.rename(side.top, f"{side.top}.{files.new_token()}")
        if is_gone := not os.path.isdir(side.top):
            side.start_anew()
        return is_gone

    def _pause(self, seconds: float) -> None:
        time.sleep(seconds)
        self._tick()

    def _tick(self) -> None:
        """Raise Ended if the step or the run is over."""
        if not self._checks.is_due():
            return
        if self._hurry:
            own = self._hurry[1] if time.monotonic() > self._hurry[0] else None
        else:
            own = watch.on_file(self._step.cancellation)() or (self._lease.check() if self._lease else None)
        if verdict := own or watch.on_file(self._root.sentinel)():
            raise watch.Ended(verdict)


def _raise_troubles(receipt: Receipt, heading: str) -> None:
    if receipt.troubles:
        raise Unreachable(heading, *text.first_few(receipt.troubles))


def _reclaim(folder: str) -> None:
    """Take back a folder that a container has made. An empty one can be reached only through its parent."""
    engines = Engine.installed()
    with trace.ignoring(AicrunError):  # the merge reports what it then cannot change
        if not reclaiming.reclaim(Path(folder), engines):
            reclaiming.reclaim(Path(folder).parent, engines)
