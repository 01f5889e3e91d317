"""Keeping a script's `docker rm -f NAME` away from the containers of others. Each container is judged alone."""

import os
from collections.abc import Sequence

from aicrun import messages, trace
from aicrun.containers import labels, removal, unfenced
from aicrun.containers.engine import Container, Engine
from aicrun.containers.gate import names
from aicrun.containers.owner import Owner
from aicrun.errors import Refusal

STARTING = ("start", "restart")
_USING = (*STARTING, "unpause", "enter")
_DISTURBING = ("stop", "kill", "rm", "remove", "restart", "pause", "rename", "update")


def find(engine: Engine, words: Sequence[str], owner: Owner) -> list[Container]:
    """What these names and ids mean to this job."""
    if owner.record is None:
        return []
    scopes = owner.context.scopes if owner.gate else ()
    found = engine.inspect([*words, *(name for word in words for name in names.mapped(word, scopes))])
    ours = {names.as_given(container) for container in found if container.labels.get(labels.SCOPE) in scopes}
    return [c for c in found if c.name not in ours or c.labels.get(labels.SCOPE) in scopes or _by_id(c, words)]


def _by_id(container: Container, words: Sequence[str]) -> bool:
    return any(container.id.startswith(word) for word in words)


def judge(engine: Engine, container: Container, action: str, owner: Owner) -> None:
    """Raises Refusal if this job may not do that to it."""
    if owner.is_foreign(container.labels):
        # An ended job's container may be removed, but never used: it still holds that job's GPUs.
        if action in _USING or not labels.abandoned(container, owner.context.settings):
            raise Refusal(
                f"will not {action} container {container.name}: it belongs to {labels.owner(container.labels)}.",
                "Name your own containers, or pick them with --filter label=aicrun.exec=$AICRUN_EXEC.",
            )
    elif labels.SCOPE not in container.labels:
        _judge_unlabelled(engine, container, action, owner)


def _judge_unlabelled(engine: Engine, container: Container, action: str, owner: Owner) -> None:
    if owner.record is None:
        return
    run, started = owner.record.root, f"started-{container.id[:12]}"
    if action in STARTING:
        unfenced.must_not_start(engine, container, owner)
    if action == "enter":
        unfenced.warn_of_entering(engine, container, owner)
    elif action == "start" and container.state != "running":
        with trace.ignoring(OSError):
            run.mark(started)
    elif action in _DISTURBING and not run.marked(started):
        what = f"container {container.name} was not started by this run, and may be a colleague's."
        if owner.context.settings.unlabelled == "refuse":
            raise Refusal(f"will not {action} it: {what}", "The setting `unlabelled` spares such containers.")
        owner.once(f"unlabelled-{container.id[:12]}", what, 'With unlabelled = "refuse" it would be spared.')


def reclaim(engine: Engine, holder: Container, owner: Owner) -> bool:
    """Removes the container if an ended job of this user has left it. Returns whether its name is free now."""
    is_mine = labels.SCOPE in holder.labels and holder.labels.get(labels.UID) == str(os.getuid())
    if not (is_mine and labels.abandoned(holder, owner.context.settings)):
        return False
    if removal.has_inherited_labels(engine, holder) or removal.remove(engine, [holder]):
        return False
    messages.note(f"removed container {holder.name}, left by {labels.owner(holder.labels)}")
    return True


def free_name(engine: Engine, name: str, owner: Owner) -> None:
    """Where no gate maps names, one that a live job holds is refused."""
    if owner.record is None or owner.gate:
        return
    for holder in engine.inspect([name]):
        if holder.name == name and not reclaim(engine, holder, owner) and owner.is_foreign(holder.labels):
            judge(engine, holder, "take the name of", owner)
