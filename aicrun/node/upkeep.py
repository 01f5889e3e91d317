"""What exec sees to while its command runs."""

import time
from typing import TYPE_CHECKING

from aicrun import installation, messages, trace
from aicrun.containers.context import Context, Unguarded
from aicrun.containers.shims import Shims
from aicrun.errors import AicrunError
from aicrun.gpus.model import Machine
from aicrun.node.gates import Gates
from aicrun.node.steps.shells import Shells
from aicrun.node.watchdog import Watchdog
from aicrun.records import nfs
from aicrun.records.record import Record
from aicrun.runs.watch import Ended, on_file

if TYPE_CHECKING:
    from aicrun.node.masking.foreign_use import ForeignUse

_OFTEN, _SELDOM = 1, 60
_SOON, _AT_FIRST = 0.05, 5  # meanwhile masks are looked at every turn, since a worker with a wrong one may not last
_MASK_ONLY = "said/advisory.json"  # the exec has started a container that is confined by mask only


class Upkeep:
    """None of it is done for a command that is over at once. A look at GPUs or masks may raise `Ended`."""

    def __init__(
        self,
        record: Record,
        context: Context,
        machine: Machine,
        gates: Gates,
        watchdog: Watchdog | None,
        shims: Shims | None,
        shells: Shells | None,
    ) -> None:
        self.record, self.context, self.watchdog, self.shims = record, context, watchdog, shims
        self.machine, self.gates, self.shells = machine, gates, shells
        self._is_bypassed = self._is_unguarded = False
        self._foreign_use: ForeignUse | None = None
        allocation = context.allocation
        # Where the kernel confines the job, only a container can reach other jobs' GPUs.
        self._is_exposed = len(machine.reachable) > len(allocation.gpus) + len(allocation.rest_of_job or ())
        self._began = self._often = self._seldom = time.monotonic()

    def see_to(self) -> None:
        if self.watchdog:
            with trace.ignoring(AicrunError, OSError):  # the next turn tries again
                self.watchdog.keep_running()
        self.gates.see_to()
        now = time.monotonic()
        if now - self._began > _SOON:
            self._see_to_foreign_use()
        if _SOON < now - self._began < _AT_FIRST or now - self._often >= _OFTEN:
            with trace.ignoring(AicrunError, OSError):
                self._see_to_masks()
        if now - self._often >= _OFTEN:
            self._often = now
            with trace.ignoring(AicrunError, OSError):
                self._see_to_shims()
        if now - self._seldom >= _SELDOM:
            self._seldom = now
            with trace.ignoring(AicrunError, OSError):
                self._see_to_shared_things()

    def look_at_record(self) -> None:
        if self.shells:
            self.shells.see_to()
        if not self._is_exposed and self.machine.total > len(self.machine.reachable):
            self._is_exposed = nfs.exists(self.record.path / _MASK_ONLY)
        if not self._is_unguarded and (told := self.record.try_read("unguarded", Unguarded)):
            self._is_unguarded = True
            messages.warn(
                f"the guard container was lost, and no new one has started yet: {told.why}",
                "If the job is killed meanwhile, its containers stay until the next exec or `aicrun cleanup`.",
            )

    def finish(self) -> None:
        """For what the command has done since the last turn."""
        self.gates.see_to()
        if self._foreign_use:
            self._see_to_foreign_use()
        if self.context.allocation.node_count > 1:
            with trace.ignoring(AicrunError, OSError):
                self._see_to_masks()
        # A shim or an exec below may have just ended the run, and the command has passed over their failure.
        stop = on_file(self.record.root.cancellation)() if time.monotonic() - self._began > _SOON else None
        if stop and stop.source == "aicrun":
            raise Ended(stop)

    def _see_to_foreign_use(self) -> None:
        if self._is_exposed:
            from aicrun.node.masking.foreign_use import ForeignUse

            self._foreign_use = self._foreign_use or ForeignUse(self.record, self.context, self.machine)
            with trace.ignoring(AicrunError, OSError):
                self._foreign_use.look()

    def _see_to_masks(self) -> None:
        if self.shims and self.context.masking.values is not None:
            from aicrun.node.masking import overrides

            overrides.look(self.record, self.context, self.machine)

    def _see_to_shims(self) -> None:
        if self.shims:
            self.shims.mend_spare()
        if self.shims and not self._is_bypassed:
            from aicrun.node import bypass

            self._is_bypassed = bypass.warn_of_any_below()

    def _see_to_shared_things(self) -> None:
        installation.ensure_copy(self.context.settings.path("state_dir"))
        if self.shims:
            self.shims.look_after_shared()
