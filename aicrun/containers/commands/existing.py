"""The verbs that act on containers which exist, such as stop and rm."""

from collections.abc import Callable

from aicrun import messages, options
from aicrun.containers import labels, neighbours, resources
from aicrun.containers.commands import grammars
from aicrun.containers.engine import Container, Engine
from aicrun.containers.owner import Launch, Owner
from aicrun.errors import REFUSED, Refusal
from aicrun.options import Option

VERBS = (*neighbours.ENDING, "restart", "pause", "rename", "start")
_SELECTING = ("all", "latest", "filter")


def vet(
    engine: Engine, verb: str, arguments: list[str], owner: Owner, command: Callable[[list[str]], list[str]]
) -> Launch:
    """Leave out the containers that are not this job's to touch. `command` gives the line for some arguments."""
    if owner.record is None or (owner.gate and verb in neighbours.ENDING):
        return Launch(command(arguments))
    given, names = (grammars.REMOVE if verb in neighbours.REMOVING else grammars.LIFECYCLE).scan_mixed(arguments)
    targets = (names[:1] if verb == "rename" else names) or _selected(engine, verb, given)
    found = neighbours.find(engine, targets, owner)
    # `docker rm -f $(docker ps -aq)` means the users' containers, not the guards.
    spared = [container for container in found if labels.GUARD in container.labels]
    refusals = []
    for container in [container for container in found if container not in spared]:
        try:
            if not _is_allowed(engine, container, verb, given, owner):
                spared.append(container)
        except Refusal as refusal:
            refusals.append(refusal)
            spared.append(container)
    if not spared:
        return Launch(command(arguments))
    kept = [word for word in targets if not any(container.is_meant_by(word) for container in spared)]
    if refusals and not kept:
        raise Refusal(*dict.fromkeys(line for refusal in refusals for line in refusal.args))
    for reason in refusals:
        messages.error(reason.args[0])
    argv = command([*options.words(o for o in given if o.name not in _SELECTING), *kept]) if kept else ["true"]
    return Launch(["/bin/sh", "-c", f'"$@"; exit {REFUSED}', "sh", *argv] if refusals else argv)


def _selected(engine: Engine, verb: str, given: list[Option]) -> list[str]:
    """Return the ids that podman's --all, --latest and --filter stand for."""
    if not any(option.name in _SELECTING and option.enabled for option in given):
        return []
    which = [] if verb in ("kill", "pause") else ["--all"]
    narrowing = [f"--{o.name}={o.value or 'true'}" for o in given if o.name in ("latest", "filter")]
    return engine.answer("ps", *which, *narrowing, "--quiet", "--no-trunc").split()


def _is_allowed(engine: Engine, container: Container, verb: str, given: list[Option], owner: Owner) -> bool:
    """Return False if it is passed over, and raise Refusal if the command is to fail."""
    if verb not in neighbours.ENDING:
        neighbours.judge(engine, container, verb, owner)
        return True
    if verb in neighbours.REMOVING and not options.has(given, "volumes"):
        resources.remember_anonymous([container], owner)
    return not neighbours.passes_over(engine, container, verb, owner, force=options.has(given, "force"))
