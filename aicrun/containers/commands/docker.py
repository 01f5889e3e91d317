"""Docker's and podman's command lines, as an adapter round the fence."""

import csv
import os
from collections.abc import Callable, Mapping, Sequence

from aicrun import options, programs, text
from aicrun.containers import daemon, labels, neighbours, unfenced
from aicrun.containers.commands import existing, grammars
from aicrun.containers.commands.prefix import Command
from aicrun.containers.engine import CONNECTION_VARIABLES, Container, Engine, EngineKind
from aicrun.containers.fence import Fence
from aicrun.containers.owner import Launch, Owner
from aicrun.containers.request import Request, is_steering
from aicrun.errors import Refusal
from aicrun.options import Option

CREATING = ("run", "create")
_BEYOND_THE_FENCE = (
    *("kube play", "play kube", "pod create", "pod start", "pod restart", "pod clone"),
    *("container clone", "container restore", "container runlabel", "service create", "stack deploy"),
)


def split(command: Command) -> tuple[list[Option], list[str], list[str]]:
    """Global options, the words of the verb, and the verb's arguments."""
    leading, rest = (grammars.PODMAN if command.name == "podman" else grammars.DOCKER).scan(command.arguments)
    length = 2 if rest[:1] in (["container"], ["network"], ["system"]) else 1
    return leading, rest[:length], rest[length:]


def engine_of(command: Command, leading: Sequence[Option] = (), program: str = "") -> Engine:
    program = program or command.program
    path = programs.find(program, command.env.get("PATH")) or program
    kind = _kind_of(program, path)
    env = {name: command.env[name] for name in CONNECTION_VARIABLES if name in command.env}
    argv = (*command.sudo, path, *options.words(leading))
    return Engine(kind, argv, env, rootless=kind == "podman" and not command.as_root)


def _kind_of(program: str, path: str) -> EngineKind:
    """Some distributions install podman under Docker's name, as a link or as a small script."""
    if "podman" in os.path.basename(program) or "podman" in os.path.basename(os.path.realpath(path)):
        return "podman"
    if os.path.isfile(path) and os.path.getsize(path) < 1024:
        with open(path, "rb") as script:
            if b"/podman" in script.read():
                return "podman"
    return "docker"


def prepare(command: Command, owner: Owner) -> Launch:
    leading, verb, arguments = split(command)
    engine, head = engine_of(command, leading), [*options.words(leading), *verb]
    name = " ".join(verb).removeprefix("container ")
    detaches = False
    if name in CREATING:
        arguments, detaches = _create(command, name, arguments, engine, owner)
    elif name == "exec":
        given, rest = grammars.EXEC.scan(arguments)
        target = neighbours.check(engine, rest[:1], "enter", owner)
        for container in target:
            unfenced.warn_of_entering(engine, container, owner)
        arguments = [*entering(command, given, target, owner), *rest]
    elif name in existing.VERBS:
        arguments = existing.vet(engine, name, arguments, owner)
    elif name in ("prune", "system prune"):
        arguments = existing.spare_from_prune(engine, arguments, owner)
    elif name == "network create" and not owner.direct:
        owner.before_create(engine, gpus=False, networks=True)
        arguments = [*label_options(owner.labels_for(None, detaches=False)), *arguments]
    elif (spoken := " ".join([*verb, *arguments][:2])) in _BEYOND_THE_FENCE and owner.machine.total:
        advice = "They can reach other jobs' GPUs, and stay when the run ends. Use `run` or compose."
        owner.once(text.slug(spoken), f"aicrun cannot fence the containers of `{command.name} {spoken}`.", advice)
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
        request = daemon.request_on(engine)
        request.offered = owner.direct
        given = _read(command, given, request)
        decided = owner.decide(request)
        if engine.rootless and decided.gids:
            given = [o for o in given if (o.name, o.value) != ("group-add", "keep-groups")]
        if request.privileged and not decided.privileged:
            given = [o for o in given if o.name != "privileged"]
        added = fence_options(decided, engine)
    if name := options.last(given, "name"):
        neighbours.free_name(engine, name, owner)
    owner.before_create(engine, gpus=bool(decided and decided.gpus))
    added += label_options(owner.labels_for(decided, detaches=detaches))
    return [*added, *options.words(given), *image_on], detaches


def _read(command: Command, given: list[Option], request: Request) -> list[Option]:
    """Fill in the request, and return the options that are none of its business."""
    request.privileged = options.has(given, "privileged")
    inherited = ["*"] if options.has(given, "env-host") else []
    request.variables(command.variables(values(given, "env-file"), inherited + values(given, "env")))
    readers: dict[str, Callable[[str], bool]] = {
        "device": request.device,
        "volume": lambda spec: ":" in spec and request.bind(spec),
        "mount": lambda spec: request.bind(mount_source(spec)),
        "device-cgroup-rule": request.cgroup_rule,
        "annotation": request.annotation,
        "gpus": request.gpus,
        "runtime": request.runtime,
        "group-add": request.group,
        "env": lambda entry: is_steering(entry.partition("=")[0]),
    }
    return [o for o in given if not (o.name in readers and readers[o.name](o.value or ""))]


def entering(command: Command, given: list[Option], found: list[Container], owner: Owner) -> list[str]:
    """The options of an `exec` into a container, with its masks in that container's numbers."""
    variables = command.variables(values(given, "env-file"), values(given, "env"))
    request = Request()
    request.variables(variables)
    if not request.masks or not found or labels.DEVICES not in found[0].labels:
        return options.words(given)
    view = found[0].labels.get(labels.VIEW)
    request.nodes = found[0].labels[labels.DEVICES].split()
    request.count, request.binds_dev = 0, view != "own"
    request.rootless, request.opens_any_device = view == "host", view == "machine"
    env = {name: value for name, value in owner.decide(request).env.items() if name not in request.toolkit}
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


def label_options(marks: Mapping[str, str]) -> list[str]:
    return [f"--label={name}={value}" for name, value in marks.items()]


def values(given: Sequence[Option], name: str) -> list[str]:
    return [option.value or "" for option in given if option.name == name]


def mount_source(spec: str) -> str:
    fields = dict(
        field.partition("=")[::2] for field in next(csv.reader([spec.replace("\n", " ").replace("\r", " ")]), [])
    )
    fields = {key.lower(): value for key, value in fields.items()}
    return fields.get("source") or fields.get("src", "")
