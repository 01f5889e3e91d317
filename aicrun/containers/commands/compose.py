"""Compose, as an adapter round the fence. Compose resolves its own model, and runs a fenced copy of it."""

import json
import os
import socket
from typing import Any

from aicrun import limits, messages, options, programs
from aicrun.containers import daemon, labels, neighbours
from aicrun.containers.commands import compose_model, docker, grammars
from aicrun.containers.commands.prefix import Command
from aicrun.containers.engine import Container, Engine
from aicrun.containers.fence import Fence
from aicrun.containers.gate import builders
from aicrun.containers.owner import Launch, Owner
from aicrun.containers.request import Request, is_steering
from aicrun.errors import Clash, Refusal
from aicrun.options import Option

CREATING = ("up", "run", "create", "scale", "watch")
_PROJECT_FREE = ("build", "config", "convert", "help", "ls", "publish", "pull", "push", "version")
_PROJECT, _SERVICE = "com.docker.compose.project", "com.docker.compose.service"


def prepare(command: Command, head: list[str], arguments: list[str], engine: Engine, owner: Owner) -> Launch:
    launch = _prepare(command, head, arguments, engine, owner)
    builder = owner.gate and "BUILDX_BUILDER" not in command.env and builders.chosen(command.env, owner.gate.upstream)
    return launch._replace(changes={"BUILDX_BUILDER": builder}) if builder else launch


def _prepare(command: Command, head: list[str], arguments: list[str], engine: Engine, owner: Owner) -> Launch:
    leading, rest = grammars.COMPOSE.scan(arguments)
    if not rest or rest[0] in _PROJECT_FREE or rest[1:2] in (["--help"], ["-h"]):
        return Launch(command.with_arguments([*head, *arguments]))
    call = _Call(command, head, leading, engine, owner)
    verb = rest[0]
    if verb in CREATING:
        return call.create(verb, rest[1:])
    project, existing = call.project(options.last(leading, "project-name") or call.model([])["name"], detaches=False)
    if verb == "exec":
        given, operands = grammars.COMPOSE_RUN.scan(rest[1:])
        found = [container for container in existing if [container.labels.get(_SERVICE)] == operands[:1]]
        rest = [verb, *docker.entering(command, given, found, owner), *operands]
    return Launch(call.argv([f"--project-name={project}", *rest], without=("project-name",)))


class _Call:
    """One compose command line, with the options that come before its verb."""

    def __init__(self, command: Command, head: list[str], leading: list[Option], engine: Engine, owner: Owner):
        self.command, self.head, self.leading, self.engine, self.owner = command, head, list(leading), engine, owner
        for at, option in enumerate(leading):
            if (option.name, option.value) == ("file", "-"):  # stdin can be read only once, and we need it twice
                path = programs.in_memory("compose.yaml", limits.read(0, limits.SCRIPT), inherited=True)
                self.leading[at] = Option("file", path, (f"--file={path}",))
        files = docker.values(leading, "file") or os.environ.get("COMPOSE_FILE", "").split(":")
        self.directory = options.last(leading, "project-directory") or os.path.dirname(files[0]) or "."
        if files[0] == "-":
            self.leading.append(Option("project-directory", self.directory, (f"--project-directory={self.directory}",)))

    def argv(self, arguments: list[str], without: tuple[str, ...] = ()) -> list[str]:
        kept = options.words(option for option in self.leading if option.name not in without)
        return self.command.with_arguments([*self.head, *kept, *arguments])

    def config(self, *arguments: str) -> programs.Reply:
        path = programs.without_shims(os.environ.get("PATH", os.defpath))
        return programs.call(self.argv([*arguments], without=("dry-run",)), env={**os.environ, "PATH": path})

    def model(self, services: list[str]) -> dict[str, Any]:
        reply = self.config("config", "--format=json", *services)
        try:
            model: dict[str, Any] = json.loads(reply.out)
        except ValueError:
            raise Refusal("compose (version 2 or later) could not resolve its files.", reply.complaint) from None
        return model

    def project(self, name: str, *, detaches: bool) -> tuple[str, list[Container]]:
        """A name of our own, so that no other job's containers count as this project's."""
        context = self.owner.context
        shared, private = (f"{name}-{end}" for end in (context.shared_scope, context.labels[labels.EXEC][:8]))
        found = self.engine.containers(f"{_PROJECT}={shared}") if self.owner.record else []
        if found or detaches or self.owner.record is None:
            return shared, found
        return private, self.engine.containers(f"{_PROJECT}={private}")

    def create(self, verb: str, arguments: list[str]) -> Launch:
        owner, engine = self.owner, self.engine
        if verb == "run":
            given, operands = grammars.COMPOSE_RUN.scan(arguments)
            targets = operands[:1]
        else:
            given, operands = grammars.COMPOSE_UP.scan_mixed(arguments)
            targets = [operand.partition("=")[0] for operand in operands]
        detaches = verb in ("create", "scale") or options.has(given, "detach", "wait", "no-start")
        detaches &= owner.direct or owner.is_task
        model = self.model(targets)
        project, existing = self.project(model["name"], detaches=detaches)
        stack = {labels.STACK: model["name"]}
        compose_model.rename(model, project)

        wants_gpus = False
        for name, service in model.get("services", {}).items():
            request = daemon.request_on(engine)
            variables: dict[str, str] = {}
            if verb == "run" and [name] == targets:
                given, variables = self._run_options(given, request)
            decided = self._fence(name, service, request, variables)
            wants_gpus |= bool(decided and decided.gpus)
            earlier = [container for container in existing if container.labels.get(_SERVICE) == name]
            compose_model.label(service, _steady(owner.labels_for(decided, detaches=detaches), earlier) | stack)
            if not owner.gate and (wanted := service.get("container_name")):
                self._settle_name(model, service, wanted, project, earlier)
        mapped_networks = compose_model.named_networks(model) if owner.gate else []
        for resource in [*compose_model.own_resources(model), *mapped_networks]:
            compose_model.label(resource, _steady(owner.labels_for(None, detaches=detaches), existing))
        for volume in model.get("volumes", {}).values():  # these pass the gate untouched
            volume.get("labels", {}).pop(labels.FENCED, None)
        if existing:
            compose_model.mention(model, self.config("--profile=*", "config", "--services").out.split())

        self._tell(model, project, detaches=detaches)
        owner.before_create(engine, gpus=wants_gpus, networks=True)
        fenced = programs.in_memory("compose.json", json.dumps(model).encode(), inherited=True)  # it holds secrets
        ours = [f"--file={fenced}", f"--project-name={project}"]
        ours.append(f"--project-directory={self.directory}")
        rest = [verb, *options.words(given), *operands]
        return Launch(self.argv(ours + rest, without=("file", "project-name", "project-directory")), detaches)

    def _fence(self, name: str, service: dict[str, Any], request: Request, variables: dict[str, str]) -> Fence | None:
        """None for a service that is exempt."""
        if self.owner.exempts(service.get("labels", {}), f"the service {name}"):
            return None
        compose_model.read(service, request, variables)
        decided = self.owner.decide(request)
        compose_model.apply(service, decided, self.engine)
        if confinement := self.owner.confinement(decided):
            compose_model.confine(service, confinement)
        if ours := self.owner.share_on(self.engine):
            compose_model.limit(service, ours)
        return decided

    def _tell(self, model: dict[str, Any], project: str, *, detaches: bool) -> None:
        """What the new project name means for the user."""
        if detaches:
            messages.note(f"the compose project is {project}: run later compose commands under exec, or with -p")
        if any(volume in compose_model.own_resources(model) for volume in model.get("volumes", {}).values()):
            advice = "compose volumes are private to this run, and go with it. To keep one, give it a name:."
            self.owner.once("volumes", advice)

    def _run_options(self, given: list[Option], request: Request) -> tuple[list[Option], dict[str, str]]:
        """`run` adds variables and volumes to its service. Those that steer GPUs move into the model."""
        if name := options.last(given, "name"):
            neighbours.free_name(self.engine, name, self.owner)
        from_files = self.command.variables(docker.values(given, "env-from-file"), [])
        if steering := [name for name in from_files if is_steering(name)]:
            raise Refusal(
                f"--env-from-file sets {steering[0]}, which aicrun cannot override there.", "Pass it with -e."
            )
        variables = self.command.variables([], docker.values(given, "env"))
        taken = {"env": lambda entry: is_steering(entry.partition("=")[0]), "volume": request.bind}
        return [o for o in given if not (o.name in taken and taken[o.name](o.value or ""))], variables

    def _settle_name(
        self, model: dict[str, Any], service: dict[str, Any], wanted: str, project: str, earlier: list[Container]
    ) -> None:
        """A fixed container_name is kept if it is free, because scripts use it. This is for where no gate maps it."""
        name = earlier[0].name if earlier else wanted
        if not earlier and self.owner.record:
            try:
                neighbours.free_name(self.engine, wanted, self.owner)
                if any(labels.SCOPE in container.labels for container in self.engine.inspect([wanted])):
                    raise Refusal
                _claim(wanted)
            except (Refusal, OSError):
                if compose_model.would_meet_namesake(model, service):
                    holders = [labels.owner(holder.labels) for holder in self.engine.inspect([wanted])]
                    held = f"{holders[0] if holders else 'another job'} has a container {wanted}"
                    raise Clash(f"{held}, on a network that ours would be on too.") from None
                name = f"{wanted}-{project.rpartition('-')[2]}"
                messages.warn(f"another job uses the container name {wanted}, so ours is {name}.")
        compose_model.rename_container(model, service, name)


def _steady(marks: dict[str, str], earlier: list[Container]) -> dict[str, str]:
    """Compose recreates what has new labels, so what this job already runs on the same GPUs keeps its owner."""
    if earlier and marks.get(labels.DEVICES) in (None, earlier[0].labels.get(labels.DEVICES)):
        return {name: earlier[0].labels.get(name, value) for name, value in marks.items()}
    return marks


def _claim(name: str) -> None:
    """Two jobs may find a name free at the same instant. An abstract socket lasts as long as compose runs."""
    claim = socket.socket(socket.AF_UNIX)
    claim.bind(f"\0aicrun-container-{name}"[:100])
    os.set_inheritable(claim.detach(), True)
