"""Keeping a script's `docker rm -f NAME` away from the containers of other live jobs."""

import os
from collections.abc import Sequence

from aicrun import messages, options
from aicrun.containers import grammars, labels, removal
from aicrun.containers.engine import Container, Engine
from aicrun.containers.request import Request
from aicrun.containers.scene import Scene
from aicrun.errors import Refusal

VERBS = ("stop", "kill", "rm", "remove", "restart", "pause", "rename", "start")


def check(engine: Engine, names: Sequence[str], action: str, scene: Scene) -> list[Container]:
    found = engine.inspect(names) if scene.record else []
    for container in found:
        if not scene.is_foreign(container.labels):
            continue
        # An ended job's container may be removed, but never used: it still holds that job's GPUs.
        if action in ("start", "restart", "enter") or not labels.abandoned(container.labels, scene.context.settings):
            raise Refusal(
                f"will not {action} container {container.name}: it belongs to {labels.owner(container.labels)}.",
                "Give your containers names of their own, such as NAME-$SLURM_JOB_ID.",
            )
    return found


def vet(engine: Engine, verb: str, arguments: list[str], scene: Scene) -> list[str]:
    given, names = (grammars.REMOVE if verb in ("rm", "remove") else grammars.LIFECYCLE).scan_mixed(arguments)
    targets = names[:1] if verb == "rename" else names
    if not targets and scene.record and (options.has(given, "all", "latest") or options.last(given, "filter")):
        targets = engine.ids(labels.SCOPE)
    found = check(engine, targets, verb, scene)
    for container in found if verb in ("start", "restart") else ():
        _must_be_fenced(container, scene)
    guards = [container for container in found if labels.GUARD in container.labels]
    # `docker rm -f $(docker ps -aq)` means the user's containers, not our guard.
    kept = [name for name in names if not any(name == c.name or c.id.startswith(name) for c in guards)]
    if len(kept) == len(names):
        return arguments
    if not kept:
        raise NothingToDo
    return [*options.words(given), *kept]


def _must_be_fenced(container: Container, scene: Scene) -> None:
    """The devices of a container are fixed when it is created."""
    request, owned = Request(), scene.context.allocation.gpus
    for device in container.devices:
        request.device(device)
    ours = {node for gpu in owned for node in (gpu.device, gpu.card)}
    wide = (request.everything or container.privileged) and len(owned) < scene.machine.total
    if labels.SCOPE not in container.labels and (wide or set(request.nodes) - ours):
        raise Refusal(
            f"will not start container {container.name}: it was created without aicrun, and reaches others' GPUs.",
            "Remove it, and create it again under exec.",
        )


def spare_from_prune(engine: Engine, arguments: list[str], scene: Scene) -> list[str]:
    """Docker spares only what matches every `label!` filter, so ours would cancel one of the user's."""
    if not any("label!" in word for word in arguments):
        return [f"--filter=label!={labels.SCOPE}", *arguments]
    stopped = [c.id for c in engine.containers(labels.SCOPE) if c.state != "running"] if scene.record else []
    check(engine, stopped, "prune", scene)
    return arguments


class NothingToDo(Exception):
    """The command named only our guard."""


def free_name(engine: Engine, name: str, scene: Scene) -> None:
    """A name that an ended job of the same user holds is freed; one that a live job holds is refused."""
    for container in engine.inspect([name]) if scene.record else []:
        if container.name != name or labels.SCOPE not in container.labels:
            continue
        mine = container.labels.get(labels.UID) == str(os.getuid())
        if mine and labels.abandoned(container.labels, scene.context.settings):
            if not removal.remove(engine, [container]):
                messages.note(f"removed container {name}, left by {labels.owner(container.labels)}")
        else:
            check(engine, [container.id], "take the name of", scene)
