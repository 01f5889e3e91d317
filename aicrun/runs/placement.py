"""Steering a job away from nodes that are being avoided."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence

from aicrun import messages, options
from aicrun.health.history import History
from aicrun.options import Option
from aicrun.schedulers import batch
from aicrun.schedulers.base import Scheduler


def exclusion(
    scheduler: Scheduler,
    given: Sequence[Option],
    script: str,
    argv: Sequence[str],
    env: Mapping[str, str],
    also: Collection[str] = (),
) -> tuple[list[str], list[str]]:
    """The option to add, and the nodes in it. An explicit -w wins, and the job must still fit somewhere."""
    if not scheduler.queues or options.last(given, "nodelist", "nodefile"):
        return [], []
    incidents = History(scheduler.settings).incidents()
    own = options.last(given, "exclude") or os.environ.get("SBATCH_EXCLUDE")

    def option(nodes: list[str]) -> list[str]:
        return [f"--exclude={','.join(filter(None, (own, *nodes)))}"] if nodes else []

    def fits(nodes: list[str]) -> bool:
        spoken = batch.spelled([o for o in batch.SBATCH.scan(argv)[0] if o.name not in ("quiet", "wait")])
        return scheduler.can_exclude(nodes, script, [*spoken, *option(nodes)], env)

    chosen = _as_many_as_fit(list(dict.fromkeys([*also, *incidents])), fits)
    for node, incident in incidents.items():
        if node in chosen:
            messages.note(f"avoiding node {node}: {incident.reason}")
    return option(chosen), chosen


def _as_many_as_fit(wanted: list[str], fits: Callable[[list[str]], bool]) -> list[str]:
    """Each try is a call to the controller, so the whole list goes first."""
    if not wanted or fits(wanted):
        return wanted
    chosen: list[str] = []
    if len(wanted) > 1:
        for node in wanted:
            if fits([*chosen, node]):
                chosen.append(node)
    return chosen
