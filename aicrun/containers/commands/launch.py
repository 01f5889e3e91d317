"""Handing a command line to the adapter for its program."""

from collections.abc import Sequence

from aicrun import options, programs
from aicrun.containers import neighbours, shims
from aicrun.containers.commands import docker, grammars, images, prefix, routing
from aicrun.containers.gate import builders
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
    engine = docker.engine_of(command, leading, program="docker" if command.name == "docker-compose" else "")
    gates = owner.context.gates if owner.record else ()
    if builders.saves_address([*verb, *arguments]):
        route = routing.to_engine(leading)
    else:
        route = routing.choose(command, leading, engine, gates)
    owner.gate = route.gate
    if verb == ["compose"]:
        from aicrun.containers.commands import compose

        head = route.leading if command.name == "docker-compose" else [*route.leading, *verb]
        launch = compose.prepare(command, head, arguments, engine, owner)
    else:
        launch = docker.prepare(command, [*route.leading, *verb], engine, owner)
        if owner.record and not route.gate and images.action_of([*verb, *arguments])[0]:
            launch = launch._replace(argv=programs.myself("_images", *launch.argv))
    gate = route.gate
    if gate and "BUILDX_BUILDER" not in command.env and (builder := builders.chosen(command.env, gate.upstream)):
        route.changes["BUILDX_BUILDER"] = builder
    return launch._replace(changes={**route.changes, **launch.changes})


def is_container_command(argv: Sequence[str]) -> bool:
    return prefix.split(argv, shims.CONTAINER_PROGRAMS) is not None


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
    return command is not None and any(word in neighbours.STARTING for word in docker.split(command)[1])


def _words_of(command: prefix.Command) -> tuple[list[options.Option], list[str], list[str]]:
    """Global options, the verb, and its arguments. The program docker-compose is a verb by itself."""
    if command.name == "docker-compose":
        return [], ["compose"], command.arguments
    return docker.split(command)
