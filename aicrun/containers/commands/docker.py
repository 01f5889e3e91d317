"""Docker's and podman's command lines, as an adapter round the fence."""

from collections.abc import Callable, Sequence

from aicrun import options, programs
from aicrun.containers import daemon, labels, neighbours, share, unfenced
from aicrun.containers.commands import existing, grammars, resource_verbs
from aicrun.containers.commands.prefix import Command
from aicrun.containers.engine import Container, Engine, connection_variables, kind_of
from aicrun.containers.fence import Fence
from aicrun.containers.images.job_images import JobImages
from aicrun.containers.images.store import Store
from aicrun.containers.owner import Launch, Owner
from aicrun.containers.request import Request, is_steering
from aicrun.errors import Refusal
from aicrun.options import Option

CREATING = ("run", "create")
_LIMITS = ("cpuset-cpus", "cpuset-mems", "memory", "memory-swap", "memory-reservation")
_BEYOND_THE_FENCE = (
    *("kube play", "play kube", "pod create", "pod start", "pod restart", "pod clone"),
    *("container clone", "container restore", "container runlabel", "service create", "stack deploy"),
)


def split(command: Command) -> tuple[list[Option], list[str], list[str]]:
    """Global options, the words of the verb, and the verb's arguments."""
    leading, rest = (grammars.PODMAN if command.name == "podman" else grammars.DOCKER).scan(command.arguments)
    length = 2 if rest[:1] in (["container"], ["network"], ["volume"], ["system"]) else 1
    return leading, rest[:length], rest[length:]


def engine_of(command: Command, leading: Sequence[Option] = (), program: str = "") -> Engine:
    program = program or command.program
    path = programs.find(program, command.env.get("PATH")) or program
    argv, kind = (*command.sudo, path, *options.words(leading)), kind_of(path)
    return Engine(kind, argv, connection_variables(command.env), rootless=kind == "podman" and not command.as_root)


def prepare(command: Command, head: list[str], engine: Engine, owner: Owner) -> Launch:
    """`head` is the global options and the verb, as they are to be."""
    _, verb, arguments = split(command)
    name = " ".join(verb).removeprefix("container ")
    detaches = False
    if name in CREATING:
        arguments, detaches = _create(command, name, arguments, engine, owner)
    elif name == "exec":
        given, rest = grammars.EXEC.scan(arguments)
        target = neighbours.find(engine, rest[:1], owner)
        for container in target:
            neighbours.judge(engine, container, "enter", owner)
        arguments = [*entering(command, given, target, owner), *rest]
    elif name in existing.VERBS:
        return existing.vet(engine, name, arguments, owner, lambda words: command.with_arguments([*head, *words]))
    elif name in resource_verbs.VERBS:
        return resource_verbs.prepare(
            engine, name, arguments, owner, lambda words: command.with_arguments(head + words)
        )
    elif (spoken := " ".join([*verb, *arguments][:2])) in _BEYOND_THE_FENCE:
        unfenced.check_call(f"{command.name} {spoken}", owner)
    return Launch(command.with_arguments([*head, *arguments]), detaches)


def _create(command: Command, verb: str, arguments: list[str], engine: Engine, owner: Owner) -> tuple[list[str], bool]:
    given, image_on = grammars.RUN.scan(arguments)
    if options.has(given, "help"):
        return arguments, False
    if not image_on:
        raise Refusal(f"`{command.name} {verb}` names no image.")
    detaches = owner.direct and (verb == "create" or options.has(given, "detach"))
    marks = dict(value.partition("=")[::2] for value in values(given, "label"))
    given = [o for o in given if not (o.name == "label" and labels.is_reserved((o.value or "").partition("=")[0]))]

    decided, added = None, []
    if not owner.exempts(marks, f"the container from {image_on[0]}"):
        request = _request_for(image_on[0], engine, owner)
        given = _read(command, given, request)
        decided = owner.decide(request, engine)
        if engine.rootless and decided.gids:
            given = [o for o in given if (o.name, o.value) != ("group-add", "keep-groups")]
        if request.privileged and not decided.privileged:
            given = [o for o in given if o.name != "privileged"]
        added = fence_options(decided, engine)
        if confinement := owner.confinement(decided):
            added = list(dict.fromkeys(added + confinement.options(engine.kind)))
        if ours := owner.share_on(engine):
            added += _limit_options(ours, given)
            given = [o for o in given if o.name not in _LIMITS]
    if name := options.last(given, "name"):
        neighbours.free_name(engine, name, owner)
    owner.before_create(engine, gpus=bool(decided and decided.gpus))
    resource_verbs.use_volumes(engine, given, owner)
    marks = owner.labels_for(decided, detaches=detaches)
    if name and detaches and owner.gate and not owner.sees_later_calls():
        marks[labels.FENCED] = "fixed"
    added += labels.as_options(marks)
    if owner.record and not owner.gate and options.last(given, "pull") not in ("always", "newer"):
        image_on[0] = JobImages(Store(engine), owner).name_to_run(image_on[0])
    return [*added, *options.words(given), *image_on], detaches


def _request_for(image: str, engine: Engine, owner: Owner) -> Request:
    request = daemon.request_on(engine)
    request.offered = owner.direct
    if owner.record and owner.machine.total and not owner.gate:  # The gate looks for itself, also after a pull.
        request.toolkit.update(Store(engine).toolkit_variables(image))
    return request


def _read(command: Command, given: list[Option], request: Request) -> list[Option]:
    """Fill in the request, and return the options that are none of its business."""
    request.privileged = options.has(given, "privileged")
    restart, parent, namespace = (options.last(given, name) or "" for name in ("restart", "cgroup-parent", "cgroupns"))
    request.placement(restart=restart, cgroup_parent=parent, cgroup_namespace=namespace)
    request.annotations(dict(value.partition("=")[::2] for value in values(given, "annotation")))
    inherited = ["*"] if options.has(given, "env-host") else []
    request.variables(command.variables(values(given, "env-file"), inherited + values(given, "env")))
    readers: dict[str, Callable[[str], bool]] = {
        "device": request.device,
        "volume": lambda spec: ":" in spec and request.bind(spec),
        "mount": lambda spec: request.mount(*mount_of(spec)),
        "device-cgroup-rule": request.cgroup_rule,
        "gpus": request.gpus,
        "runtime": request.runtime,
        "group-add": request.group,
        "env": lambda entry: is_steering(entry.partition("=")[0]),
    }
    return [o for o in given if not (o.name in readers and readers[o.name](o.value or ""))]


def _limit_options(ours: share.Share, given: list[Option]) -> list[str]:
    cpus, nodes, *sizes = (options.last(given, name) or "" for name in _LIMITS)
    granted = ours.narrowed(share.Share(share.numbers(cpus), share.numbers(nodes), *map(share.size, sizes)))
    written = (share.listed(granted.cpus), share.listed(granted.nodes), *granted[2:])
    return [f"--{name}={value}" for name, value in zip(_LIMITS, written, strict=True) if value]


def entering(command: Command, given: list[Option], found: list[Container], owner: Owner) -> list[str]:
    """The options of an `exec` into a container, with its masks in that container's numbers."""
    variables = command.variables(values(given, "env-file"), values(given, "env"))
    env = owner.masks_within(found[0], variables) if found else {}
    if owner.gate:  # it translates them, and a second time would be wrong. Only a refusal's exit code is ours to give
        return options.words(given)
    kept = [o for o in given if not (o.name == "env" and (o.value or "").partition("=")[0] in env)]
    return [*(f"--env={name}={value}" for name, value in env.items()), *options.words(kept)]


def fence_options(decided: Fence, engine: Engine) -> list[str]:
    found = [f"--device={device}" for device in decided.devices]
    if engine.kind == "podman":
        found += [f"--device=nvidia.com/gpu={uuid}" for uuid in decided.uuids]
    elif decided.uuids:  # Docker reads the value as CSV, so the quotes belong to it
        fields = {"device": decided.uuids, "capabilities": decided.capabilities}
        found.append("--gpus=" + ",".join(f'"{key}={",".join(items)}"' for key, items in fields.items() if items))
    # In a user namespace the host's GIDs mean nothing, but the user's own groups can be kept.
    groups = ["keep-groups"] if engine.rootless and decided.gids else decided.gids
    return [*found, *(f"--group-add={g}" for g in groups), *(f"--env={k}={v}" for k, v in decided.env.items())]


def values(given: Sequence[Option], name: str) -> list[str]:
    return [option.value or "" for option in given if option.name == name]


def mount_of(spec: str) -> tuple[str, str]:
    """Return the type and the source in a value of --mount."""
    fields = dict(resource_verbs.mount_fields(spec))
    return fields.get("type", "").lower(), fields.get("source", "")
