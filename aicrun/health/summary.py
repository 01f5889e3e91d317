"""Node history, added up."""

from collections import Counter
from typing import NamedTuple

from aicrun.health import incidents
from aicrun.health.history import History, Incident, Outcome


class GpuSummary(NamedTuple):
    device: str
    runs: int
    failures: int
    streak: int
    causes: dict[str, int]


class NodeSummary(NamedTuple):
    node: str
    runs: int
    failures: int
    node_failures: int
    streak: int
    causes: dict[str, int]
    gpus: tuple[GpuSummary, ...]
    avoided_for: float  # seconds to go; 0 if it is not avoided
    incident: Incident | None
    recent: tuple[Outcome, ...]  # the last that count against it


def summarise(history: History) -> list[NodeSummary]:
    standing = history.incidents()
    now = history.now() if standing else 0
    found = []
    for outcomes in filter(None, (list(history.latest(name)) for name in history.nodes())):
        runs = [outcome for outcome in outcomes if outcome.result != "cleared"]
        incident = standing.get(outcomes[0].node)
        against = [outcome for outcome in runs if outcome.against_node]
        devices = sorted({device for outcome in runs for device in outcome.gpus})
        found.append(
            NodeSummary(
                node=outcomes[0].node,
                runs=len(runs),
                failures=sum(outcome.result == "failed" for outcome in runs),
                node_failures=len(against),
                streak=len(incidents.streak(outcomes)),
                causes=_causes(runs),
                gpus=tuple(_of_gpu(device, outcomes) for device in devices),
                avoided_for=incident.until - now if incident else 0,
                incident=incident,
                recent=tuple(against[:10]),
            )
        )
    return found


def _of_gpu(device: str, outcomes: list[Outcome]) -> GpuSummary:
    """A finding about one GPU of a job says nothing of the others."""
    own = [
        o if not o.finding or o.finding.device in ("", device) else o._replace(finding=None)
        for o in outcomes
        if device in o.gpus or o.result == "cleared"
    ]
    results = Counter(outcome.result for outcome in own)
    runs = results["passed"] + results["failed"]
    return GpuSummary(device, runs, results["failed"], len(incidents.streak(own)), _causes(own))


def _causes(outcomes: list[Outcome]) -> dict[str, int]:
    return dict(Counter(outcome.finding.cause for outcome in outcomes if outcome.finding).most_common())
