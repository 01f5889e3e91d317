"""What exec sees to while its command runs."""

import time
from typing import TYPE_CHECKING

from aicrun import installation, messages, trace
from aicrun.containers.context import Context, Unguarded
from aicrun.containers.shims import Shims
from aicrun.errors import AicrunError
from aicrun.gpus.model import Machine
from aicrun.node.gatehouse import Gatehouse
from aicrun.node.steps.porter import Porter
from aicrun.node.watchdog import Watchdog
from aicrun.records.record import Record

if TYPE_CHECKING:
    from aicrun.runs.strays import Strays

_OFTEN, _SELDOM = 1, 60
_SOON, _AT_FIRST = 0.05, 5  # meanwhile masks are looked at every turn, since a worker with a wrong one may not last


class Upkeep:
    """None of it is done for a command that is over at once, and none of its trouble is the command's."""

    def __init__(
        self,
        record: Record,
        context: Context,
        machine: Machine,
        gatehouse: Gatehouse,
        watchdog: Watchdog | None,
        shims: Shims | None,
        strays: "Strays | None",
    ) -> None:
        self.record, self.context, self.watchdog, self.shims, self.strays = record, context, watchdog, shims, strays
        self.machine, self.gatehouse = machine, gatehouse
        self.porter: Porter | None = None
        self._is_bypassed = self._is_unguarded = False
        self._began = self._often = self._seldom = time.monotonic()

    def see_to(self) -> None:
        self.gatehouse.see_to()
        now = time.monotonic()
        if _SOON < now - self._began < _AT_FIRST or now - self._often >= _OFTEN:
            with trace.ignoring(AicrunError, OSError):
                self._see_to_masks()
        if now - self._often >= _OFTEN:
            self._often = now
            with trace.ignoring(AicrunError, OSError):
                self._see_to_watchers()
        if now - self._seldom >= _SELDOM:
            self._seldom = now
            with trace.ignoring(AicrunError, OSError):
                self._see_to_shared_things()

    def look_at_record(self) -> None:
        if self.porter:
            self.porter.see_to()
        if not self._is_unguarded and (told := self.record.salvage("unguarded", Unguarded)):
            self._is_unguarded = True
            messages.warn(
                f"the guard container was lost, and no new one has started yet: {told.why}",
                "If the job is killed meanwhile, its containers stay until the next exec or `aicrun cleanup`.",
            )

    def finish(self) -> None:
        """For what the command has done since the last turn."""
        self.gatehouse.see_to()
        if self.context.allocation.node_count > 1:
            with trace.ignoring(AicrunError, OSError):
                self._see_to_masks()

    def _see_to_masks(self) -> None:
        if self.shims and self.context.masking.values is not None:
            from aicrun.node.masking import overrides

            overrides.look(self.record, self.context, self.machine)

    def _see_to_watchers(self) -> None:
        if self.watchdog:
            self.watchdog.replace_if_lost()
        if self.shims:
            self.shims.mend_spare()
        if self.shims and not self._is_bypassed:
            from aicrun.node import bypass

            self._is_bypassed = bypass.warn_of_any_below()

    def _see_to_shared_things(self) -> None:
        installation.keep(self.context.settings.path("state_dir"))
        if self.shims:
            self.shims.look_after_shared()
        if self.strays:
            self.strays.look()
