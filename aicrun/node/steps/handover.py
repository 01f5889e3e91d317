"""Leaving a step's containers to its allocation, whose one watchdog and guard then answer for them."""

from collections.abc import Collection

from aicrun import trace
from aicrun.containers import labels, removal
from aicrun.containers.context import Context, EngineUse
from aicrun.containers.guard import Guards
from aicrun.errors import AicrunError
from aicrun.records.identity import Process
from aicrun.records.record import Record
from aicrun.runs import processes


def hand_over(step: Record, allocation: Record, context: Context, spared: Collection[Process]) -> list[EngineUse]:
    """Move the step's engines to the allocation's record, and return the entries there.

    Nothing moves if the step has left processes, since its watchdog relays their output and serves their gate.
    """
    with trace.ignoring(AicrunError, OSError):  # the step's own watchdog then keeps the containers
        uses = EngineUse.all_of(step)
        if processes.members(step, [*spared, *(use.guard for use in uses if use.guard)]):
            return []
        uses = [use for use in uses if use.has_anything(f"{labels.EXEC}={step.header.token}")]
        guards = Guards(allocation, context)
        taken = [guards.ensure(use.engine, networks=use.networks, on_unguarded=trace.failure) for use in uses]
        if all(theirs.guarded or not ours.guarded for ours, theirs in zip(uses, taken, strict=True)):
            for use in uses:
                (step.path / f"engines/{use.engine.name}.json").unlink()
            return taken
    return []


def remove_guards(step: Record, taken: Collection[EngineUse]) -> None:
    """Remove the step's own guards, which would take its exit for a kill."""
    for use in taken:
        with trace.ignoring(AicrunError, OSError):  # the step's result must get out, even if the engine hangs
            removal.remove_guards(use.engine, step.header.token)
