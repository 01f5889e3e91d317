"""Handing a command line to the adapter for its program."""

from collections.abc import Sequence

from aicrun import options
from aicrun.containers import shims
from aicrun.containers.commands import docker, existing, grammars, prefix
from aicrun.containers.owner import Launch, Owner


def prepare(argv: Sequence[str], owner: Owner) -> Launch | None:
    """The fenced command, with its guard ready. None if this is no container command."""
    command = prefix.split(argv, shims.CONTAINER_PROGRAMS)
    if command is None:
        return None
    if command.name in ("apptainer", "singularity"):
        from aicrun.containers.commands import apptainer

        return apptainer.prepare(command, owner)
    leading, verb, arguments = _words_of(command)
    if verb == ["compose"]:
        from aicrun.containers.commands import compose

        if command.name == "docker-compose":
            return compose.prepare(command, [], arguments, docker.engine_of(command, program="docker"), owner)
        head = [*options.words(leading), *verb]
        return compose.prepare(command, head, arguments, docker.engine_of(command, leading), owner)
    try:
        return docker.prepare(command, owner)
    except existing.NothingToDo:
        return Launch(["true"])


def needs_gpus(argv: Sequence[str]) -> bool:
    """`docker exec` or `compose down` must not queue for the GPUs that their own container holds."""
    command = prefix.split(argv, ("docker", "podman", "docker-compose"))
    if command is None:
        return True
    _, verb, arguments = _words_of(command)
    if verb == ["compose"]:
        from aicrun.containers.commands import compose

        return any(word in compose.CREATING for word in grammars.COMPOSE.scan(arguments)[1][:1])
    return verb in (["run"], ["create"], ["container", "run"], ["container", "create"])


def starts_existing(argv: Sequence[str]) -> bool:
    command = prefix.split(argv, ("docker", "podman"))
    return command is not None and any(word in existing.STARTING for word in docker.split(command)[1])


def _words_of(command: prefix.Command) -> tuple[list[options.Option], list[str], list[str]]:
    """Global options, the verb, and its arguments. The program docker-compose is a verb by itself."""
    if command.name == "docker-compose":
        return [], ["compose"], command.arguments
    return docker.split(command)
