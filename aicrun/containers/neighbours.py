"""Keeping a script's `docker rm -f NAME` away from the containers of others. Each container is judged alone."""

import os
from collections.abc import Sequence

from aicrun import messages
from aicrun.containers import labels, removal, unfenced
from aicrun.containers.engine import Container, Engine
from aicrun.containers.gate import names
from aicrun.containers.owner import Owner
from aicrun.errors import Refusal

STARTING = ("start", "restart")
REMOVING = ("rm", "remove")
ENDING = ("stop", "kill", *REMOVING)
_USING = (*STARTING, "unpause", "enter")
_DISTURBING = ("restart", "pause", "rename", "update", "disconnect")


def find(engine: Engine, words: Sequence[str], owner: Owner) -> list[Container]:
    """Return what these names and ids mean to this job."""
    if owner.record is None:
        return []
    scopes = owner.context.scopes if owner.gate else ()
    found = engine.inspect([*words, *(name for word in words for name in names.mapped(word, scopes))])
    ours = {names.as_given(container) for container in found if container.labels.get(labels.SCOPE) in scopes}
    return [c for c in found if c.name not in ours or c.labels.get(labels.SCOPE) in scopes or _by_id(c, words)]


def _by_id(container: Container, words: Sequence[str]) -> bool:
    return any(container.id.startswith(word) for word in words)


def is_spared(engine: Engine, container: Container, action: str, owner: Owner) -> bool:
    """Return whether it is somebody else's, so that this job may not end or disturb it in that way."""
    if owner.is_own(container.labels):
        return False
    if labels.SCOPE in container.labels and not removal.has_inherited_labels(engine, container):
        return not labels.abandoned(container, owner.context.settings)
    if action not in REMOVING and owner.memos.has(f"started {container.id}"):
        return False
    return owner.spares_unlabelled(engine)


def passes_over(engine: Engine, container: Container, action: str, owner: Owner, *, force: bool) -> bool:
    """Return whether this stop, kill or removal must be left undone, and if so, say it once."""
    if not is_spared(engine, container, action, owner):
        if labels.SCOPE not in container.labels and owner.context.settings.unlabelled == "warn":
            said = f"container {container.name} was made without aicrun, and may be a colleague's."
            owner.once("unlabelled", said, 'It is not spared, since the setting `unlabelled` is "warn".')
        return False
    tell_of_sparing(f"container {container.name}", f"it belongs to {labels.owner(container.labels)}", owner)
    if action not in REMOVING:
        owner.memos.add(f"stopped {container.id}")
    elif force or container.state != "running" or owner.memos.has(f"stopped {container.id}"):
        hide(container, owner)
    return True


def tell_of_sparing(what: str, why: str, owner: Owner) -> None:
    owner.note_once("spared", f"passed over {what}: {why}. A job stops and removes only what is its own.")


def hide(container: Container, owner: Owner) -> None:
    """Keep its name from leading this job to it, since the job has removed it or taken the name."""
    owner.memos.add(f"hidden {container.id}")


def is_hidden(container: Container, owner: Owner) -> bool:
    return not owner.is_own(container.labels) and owner.memos.has(f"hidden {container.id}")


def is_thought_gone(container: Container, owner: Owner) -> bool:
    """Return whether the job's script believes that it has stopped or removed this spared container."""
    return is_hidden(container, owner) or owner.memos.has(f"stopped {container.id}")


def judge(engine: Engine, container: Container, action: str, owner: Owner) -> None:
    """Raise Refusal if this job may not do that to it. `passes_over` decides on stops, kills and removals."""
    if owner.is_own(container.labels):
        return
    if labels.SCOPE in container.labels:  # One of an ended job is never used either: it holds that job's GPUs.
        is_refused = action in _USING or is_spared(engine, container, action, owner)
    else:
        is_refused = action in _DISTURBING and is_spared(engine, container, action, owner)
    if is_refused or is_hidden(container, owner):
        raise _refusal(container, action)
    if action in STARTING:
        unfenced.must_not_start(engine, container, owner)
    if action == "enter":
        unfenced.warn_of_entering(engine, container, owner)
    elif action == "start" and container.state != "running":
        owner.memos.add(f"started {container.id}")


def _refusal(container: Container, action: str) -> Refusal:
    return Refusal(
        f"will not {action} container {container.name}: it belongs to {labels.owner(container.labels)}.",
        "Put the job's id in your containers' names, or pick them with --filter label=aicrun.exec=$AICRUN_EXEC.",
    )


def reclaim(engine: Engine, holder: Container, owner: Owner) -> bool:
    """Remove the container if an ended job of this user has left it. Return whether its name is free now."""
    is_mine = owner.is_foreign(holder.labels) and holder.labels.get(labels.UID) == str(os.getuid())
    if not (is_mine and labels.abandoned(holder, owner.context.settings)):
        return False
    if removal.has_inherited_labels(engine, holder) or removal.remove(engine, [holder]):
        return False
    messages.note(f"removed container {holder.name}, left by {labels.owner(holder.labels)}")
    return True


def free_name(engine: Engine, name: str, owner: Owner) -> None:
    """Where no gate maps names, refuse one that somebody else's container holds."""
    if owner.record is None or owner.gate:
        return
    for holder in engine.inspect([name]):
        if holder.name == name and not reclaim(engine, holder, owner) and is_spared(engine, holder, "rm", owner):
            raise _refusal(holder, "take the name of")
