"""The verbs that act on containers which exist, such as stop, rm and prune."""

from collections.abc import Callable

from aicrun import messages, options
from aicrun.containers import labels, neighbours
from aicrun.containers.commands import grammars
from aicrun.containers.engine import Container, Engine
from aicrun.containers.owner import Launch, Owner
from aicrun.errors import REFUSED, Refusal
from aicrun.options import Option

VERBS = ("stop", "kill", "rm", "remove", "restart", "pause", "rename", "start")
_REMOVING = ("rm", "remove")


def vet(
    engine: Engine, verb: str, arguments: list[str], owner: Owner, command: Callable[[list[str]], list[str]]
) -> Launch:
    """What may be done is done, and the exit code tells of the rest. `command` gives the line for some arguments."""
    given, names = (grammars.REMOVE if verb in _REMOVING else grammars.LIFECYCLE).scan_mixed(arguments)
    targets = names[:1] if verb == "rename" else names
    is_chosen_by_engine = options.has(given, "latest") or options.last(given, "filter")
    if not targets and owner.record and (is_chosen_by_engine or options.has(given, "all")):
        targets = engine.ids()
    found = [c for c in neighbours.find(engine, targets, owner) if not _only_clears_name(c, verb, given, names, owner)]
    # `docker rm -f $(docker ps -aq)` means the users' containers, not the guards.
    guards = [container for container in found if labels.GUARD in container.labels]
    refusals = {c.id: why for c in found if c not in guards and (why := _refusal(engine, c, verb, owner))}
    spared = guards + [container for container in found if container.id in refusals]
    if not spared:
        return Launch(command(arguments))
    kept = [word for word in targets if not any(container.is_meant_by(word) for container in spared)]
    if refusals and (is_chosen_by_engine or not kept):
        raise Refusal(*dict.fromkeys(line for refusal in refusals.values() for line in refusal.args))
    for refusal in refusals.values():
        messages.error(refusal.args[0])
    argv = command([*options.words(o for o in given if o.name != "all"), *kept]) if kept else ["true"]
    return Launch(["/bin/sh", "-c", f'"$@"; exit {REFUSED}', "sh", *argv] if refusals else argv)


def _only_clears_name(container: Container, verb: str, given: list[Option], names: list[str], owner: Owner) -> bool:
    """As a script does before it uses a name. The gate answers that there is no such container, which is no error."""
    is_forced = verb in _REMOVING and options.has(given, "force")
    return bool(is_forced and owner.gate and container.name in names and owner.is_twins(container.labels))


def _refusal(engine: Engine, container: Container, verb: str, owner: Owner) -> Refusal | None:
    try:
        neighbours.judge(engine, container, verb, owner)
    except Refusal as refusal:
        return refusal
    return None


def spare_from_prune(engine: Engine, arguments: list[str], owner: Owner) -> list[str]:
    """Docker spares only what matches every `label!` filter, so ours would cancel one of the user's."""
    if owner.context.settings.unlabelled == "refuse" and not owner.gate:
        return [f"--filter=label={labels.SCOPE}={owner.context.scopes[0]}", *arguments]
    if not any("label!" in word for word in arguments):
        return [f"--filter=label!={labels.SCOPE}", *arguments]
    for container in engine.containers(labels.SCOPE) if owner.record else []:
        if container.state != "running":
            neighbours.judge(engine, container, "prune", owner)
    return arguments
