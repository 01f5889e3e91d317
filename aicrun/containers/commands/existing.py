"""The verbs that act on containers which exist, such as stop, rm and prune."""

from aicrun import options
from aicrun.containers import labels, neighbours, unfenced
from aicrun.containers.commands import grammars
from aicrun.containers.engine import Engine
from aicrun.containers.owner import Owner

VERBS = ("stop", "kill", "rm", "remove", "restart", "pause", "rename", "start")
STARTING = ("start", "restart")


def vet(engine: Engine, verb: str, arguments: list[str], owner: Owner) -> list[str]:
    given, names = (grammars.REMOVE if verb in ("rm", "remove") else grammars.LIFECYCLE).scan_mixed(arguments)
    targets = names[:1] if verb == "rename" else names
    if not targets and owner.record and (options.has(given, "all", "latest") or options.last(given, "filter")):
        targets = engine.ids() if verb in STARTING else engine.ids(labels.SCOPE)
    found = neighbours.check(engine, targets, verb, owner)
    if verb in STARTING:
        for container in found:
            unfenced.must_not_start(engine, container, owner)
    guards = [container for container in found if labels.GUARD in container.labels]
    # `docker rm -f $(docker ps -aq)` means the user's containers, not our guard.
    kept = [name for name in names if not any(name == c.name or c.id.startswith(name) for c in guards)]
    if len(kept) == len(names):
        return arguments
    if not kept:
        raise NothingToDo
    return [*options.words(given), *kept]


def spare_from_prune(engine: Engine, arguments: list[str], owner: Owner) -> list[str]:
    """Docker spares only what matches every `label!` filter, so ours would cancel one of the user's."""
    if not any("label!" in word for word in arguments):
        return [f"--filter=label!={labels.SCOPE}", *arguments]
    stopped = [c.id for c in engine.containers(labels.SCOPE) if c.state != "running"] if owner.record else []
    neighbours.check(engine, stopped, "prune", owner)
    return arguments


class NothingToDo(Exception):
    """The command named only our guard."""
