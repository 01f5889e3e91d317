"""Keeping a script's `docker rm -f NAME` away from the containers of other live jobs."""

import os
from collections.abc import Sequence

from aicrun import messages
from aicrun.containers import labels, removal
from aicrun.containers.engine import Container, Engine
from aicrun.containers.owner import Owner
from aicrun.errors import Refusal


def check(engine: Engine, names: Sequence[str], action: str, owner: Owner) -> list[Container]:
    found = engine.inspect(names) if owner.record else []
    for container in found:
        if not owner.is_foreign(container.labels):
            continue
        # An ended job's container may be removed, but never used: it still holds that job's GPUs.
        if action in ("start", "restart", "enter") or not labels.abandoned(container, owner.context.settings):
            raise Refusal(
                f"will not {action} container {container.name}: it belongs to {labels.owner(container.labels)}.",
                "Give your containers names of their own, such as NAME-$SLURM_JOB_ID.",
            )
    return found


def free_name(engine: Engine, name: str, owner: Owner) -> None:
    """A name that an ended job of the same user holds is freed; one that a live job holds is refused."""
    if owner.record is None:
        return
    for container in engine.inspect([name]):
        if container.name != name or labels.SCOPE not in container.labels:
            continue
        mine = container.labels.get(labels.UID) == str(os.getuid())
        if mine and labels.abandoned(container, owner.context.settings):
            if not removal.remove(engine, [container]):
                messages.note(f"removed container {name}, left by {labels.owner(container.labels)}")
        else:
            check(engine, [container.id], "take the name of", owner)
