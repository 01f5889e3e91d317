"""When a node is to be avoided, and telling somebody."""

import itertools
import json
from collections.abc import Iterable

from aicrun import messages, programs, secrets, text
from aicrun.errors import AicrunError, describe
from aicrun.health.history import History, Incident, Outcome
from aicrun.records import files
from aicrun.settings import Settings

STREAK = 3  # failures of the node's kind
BLACK_HOLE = 5  # failures of any kind, of work that passes elsewhere
_RECENT = 50


def record(outcome: Outcome, settings: Settings) -> None:
    """History is an aid: trouble with it never touches a verdict."""
    history = History(settings)
    try:
        outcome = history.add(outcome)
        if (outcome.result == "failed" or outcome.against_node) and settings.avoid_for:
            reason, evidence = _case_against(outcome, history)
            incident = Incident(outcome.node, reason, outcome.time, outcome.time + settings.avoid_for, tuple(evidence))
            if reason and history.open_incident(incident):
                _announce(incident, settings)
    except (OSError, AicrunError) as error:
        messages.warn(f"cannot update the node history: {describe(error)}")


def streak(outcomes: Iterable[Outcome]) -> list[Outcome]:
    return list(itertools.takewhile(lambda outcome: outcome.against_node, outcomes))


def _case_against(outcome: Outcome, history: History) -> tuple[str, list[Outcome]]:
    if outcome.finding and outcome.finding.hard:
        return outcome.finding.summary, [outcome]
    latest = list(history.latest(outcome.node, _RECENT))
    if len(run := streak(latest)) >= STREAK and run[0].finding:
        return f"{len(run)} runs in a row failed; the last because {run[0].finding.summary}", run[:10]
    failed = list(itertools.takewhile(lambda o: o.result == "failed", latest))[:BLACK_HOLE]
    if len(failed) == BLACK_HOLE and _pass_elsewhere(failed, history):
        return f"the last {BLACK_HOLE} runs failed, while the same stages passed on other nodes.", failed
    return "", []


def _pass_elsewhere(failed: list[Outcome], history: History) -> bool:
    """Meanwhile, and without a failure: else it is a broken commit or a flaky test."""
    stages = {outcome.stage for outcome in failed}
    elsewhere = [
        outcome
        for node in history.nodes()
        for outcome in history.latest(node, _RECENT)
        if outcome.node != failed[0].node and outcome.stage in stages and outcome.time > failed[-1].time
    ]
    return {o.stage for o in elsewhere} == stages and all(o.result == "passed" or o.against_node for o in elsewhere)


def _announce(incident: Incident, settings: Settings) -> None:
    messages.warn(
        f"node {incident.node} will be avoided for {text.duration(settings.avoid_for)}: {incident.reason}",
        f"`aicrun nodes --report {incident.node}` prints a ticket; `aicrun nodes --clear {incident.node}` ends this.",
    )
    if settings.notify_command:
        secrets.hide([settings.notify_command])  # a webhook's address is its password
        evidence = json.dumps(files.encode(incident)).encode() + b"\n"
        reply = programs.call(["/bin/sh", "-c", settings.notify_command], stdin=evidence, timeout=30)
        if reply.code:
            messages.warn(f"notify_command failed: {reply.complaint}")
