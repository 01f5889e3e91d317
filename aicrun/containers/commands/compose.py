"""Compose, as an adapter round the fence. Compose resolves its own model, and runs a fenced copy of it."""

import json
import os
import shlex
from typing import Any

from aicrun import fs, locks, options, programs, trace
from aicrun.containers import daemon, labels, neighbours, resources
from aicrun.containers.commands import compose_model, compose_project, docker, grammars
from aicrun.containers.commands.compose_builds import Builds
from aicrun.containers.commands.compose_project import Project
from aicrun.containers.commands.prefix import Command
from aicrun.containers.engine import Container, Engine
from aicrun.containers.fence import Fence
from aicrun.containers.owner import Launch, Owner
from aicrun.containers.request import Request, is_steering
from aicrun.errors import Clash, Refusal
from aicrun.options import Grammar, Option

CREATING = ("up", "run", "create", "scale", "watch")
_PROJECT_FREE = ("config", "convert", "help", "ls", "publish", "pull", "push", "version")
_SERVICE = "com.docker.compose.service"
_DOWN = Grammar("compose down", valued="rmi t|timeout", flags="dry-run h|help remove-orphans v|volume|volumes")


def prepare(command: Command, head: list[str], arguments: list[str], engine: Engine, owner: Owner) -> Launch:
    leading, rest = grammars.COMPOSE.scan(arguments)
    if not rest or rest[0] in _PROJECT_FREE or rest[1:2] in (["--help"], ["-h"]):
        return Launch(command.with_arguments([*head, *arguments]))
    call = _Call(command, head, leading, engine, owner)
    verb = rest[0]
    if verb in CREATING:
        return call.create(verb, rest[1:])
    if verb == "build":
        call.remember_build(rest[1:])
        return Launch(call.argv(rest))
    project = call.project(options.last(leading, "project-name") or call.model([])["name"], detaches=False)
    if verb == "down":
        return call.down(project, rest[1:])
    if verb == "exec":
        given, operands = grammars.COMPOSE_RUN.scan(rest[1:])
        found = [container for container in project.containers if [container.labels.get(_SERVICE)] == operands[:1]]
        rest = [verb, *docker.entering(command, given, found, owner), *operands]
    return Launch(call.argv_in(project, rest))


class _Call:
    """One compose command line, with the options that come before its verb."""

    def __init__(self, command: Command, head: list[str], leading: list[Option], engine: Engine, owner: Owner):
        self.command, self.head, self.leading, self.engine, self.owner = command, head, list(leading), engine, owner
        for at, option in enumerate(leading):
            if (option.name, option.value) == ("file", "-"):  # stdin can be read only once, and we need it twice
                path = programs.in_memory("compose.yaml", fs.read(0, fs.MAX_SCRIPT), inherited=True)
                self.leading[at] = Option("file", path, (f"--file={path}",))
        files = docker.values(leading, "file") or os.environ.get("COMPOSE_FILE", "").split(":")
        self.directory = options.last(leading, "project-directory") or os.path.dirname(files[0]) or "."
        if files[0] == "-":
            self.leading.append(Option("project-directory", self.directory, (f"--project-directory={self.directory}",)))

    def argv(self, arguments: list[str], without: tuple[str, ...] = ()) -> list[str]:
        kept = options.words(option for option in self.leading if option.name not in without)
        return self.command.with_arguments([*self.head, *kept, *arguments])

    def argv_in(self, project: Project, arguments: list[str]) -> list[str]:
        if project.name == project.given:  # With --project-name and no --file, compose would not read its files.
            return self.argv(arguments)
        return self.argv([f"--project-name={project.name}", *arguments], without=("project-name",))

    def config(self, *arguments: str) -> programs.Reply:
        path = programs.without_shims(os.environ.get("PATH", os.defpath))
        return programs.call(self.argv([*arguments], without=("dry-run",)), env={**os.environ, "PATH": path})

    def model(self, services: list[str], *leading: str) -> dict[str, Any]:
        reply = self.config(*leading, "config", "--format=json", *services)
        try:
            model: dict[str, Any] = json.loads(reply.out)
        except ValueError:
            raise Refusal("compose (version 2 or later) could not resolve its files.", reply.complaint) from None
        return model

    def project(self, name: str, *, detaches: bool) -> Project:
        project = Project(name, self.directory, self.engine, self.owner, detaches=detaches)
        if self.owner.record:
            with locks.named(f"compose project {name}"):
                project.take_name()
        if not self.owner.gate:  # Any of compose's verbs may remove containers where we cannot see it.
            resources.remember_anonymous(project.containers, self.owner)
        return project

    def down(self, project: Project, arguments: list[str]) -> Launch:
        """Compose would remove volumes by name, whoever has made them. So that part is done here."""
        given, services = _DOWN.scan_mixed(arguments)
        owner, volumes = self.owner, []
        if self._is_dry_run(given):
            return Launch(self.argv_in(project, ["down", *arguments]))
        if options.has(given, "volumes"):
            names = project.volumes_on_engine()
            with trace.ignoring(Refusal):  # With -p, compose needs no file.
                created = compose_model.created(self.model(services), "volumes")
                names = {key: volume["name"] for key, volume in created.items()}
            volumes = project.removable_volumes(names)
        left_out = ["volumes"]
        if options.last(given, "rmi") and not owner.gate and owner.spares_unlabelled(self.engine):
            neighbours.tell_of_sparing("the project's images", "only the gate can tell whose they are", owner)
            left_out.append("rmi")
        argv = self.argv_in(project, ["down", *options.words(o for o in given if o.name not in left_out), *services])
        if volumes:
            removal = shlex.join([*self.engine.argv, "volume", "rm", *volumes])  # As in compose, one in use just stays.
            argv = ["/bin/sh", "-c", f'"$@" || exit; {removal} >/dev/null 2>&1; true', "sh", *argv]
        return Launch(argv)

    def _is_dry_run(self, given: list[Option]) -> bool:
        return self.owner.record is None or options.has([*self.leading, *given], "dry-run")

    def remember_build(self, arguments: list[str]) -> None:
        if self.owner.record and (worktree := compose_project.worktree_of(self.directory, self.owner)):
            images = compose_model.built_images(self.model([], "--profile=*"))
            for service in images.keys() & set(arguments) or images:
                Builds(worktree, self.engine, self.owner).remember(images[service])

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
        project = self.project(model["name"], detaches=detaches)
        existing, stack = project.containers, {labels.STACK: project.given}
        if project.name != project.given:
            compose_model.rename(model, project.name, networks=not owner.gate)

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
            if owner.record and not owner.gate and (wanted := service.get("container_name")):
                self._must_be_free(wanted)
        self._prepare_networks(model, _steady(owner.labels_for(None, detaches=detaches), existing))
        if not self._is_dry_run(given):
            self._prepare_volumes(model, project)
            if project.worktree and not options.has(given, "no-build"):
                Builds(project.worktree, engine, owner).force(model)
        if existing:
            compose_model.mention(model, self.config("--profile=*", "config", "--services").out.split())

        owner.before_create(engine, gpus=wants_gpus, networks=True)
        fenced = programs.in_memory("compose.json", json.dumps(model).encode(), inherited=True)  # it holds secrets
        ours = [f"--file={fenced}", f"--project-name={project.name}"]
        ours.append(f"--project-directory={self.directory}")
        rest = [verb, *options.words(given), *operands]
        return Launch(self.argv(ours + rest, without=("file", "project-name", "project-directory")), detaches)

    def _fence(self, name: str, service: dict[str, Any], request: Request, variables: dict[str, str]) -> Fence | None:
        """None for a service that is exempt."""
        if self.owner.exempts(service.get("labels", {}), f"the service {name}"):
            return None
        compose_model.read(service, request, variables)
        decided = self.owner.decide(request, self.engine)
        compose_model.apply(service, decided, self.engine)
        if confinement := self.owner.confinement(decided):
            compose_model.confine(service, confinement)
        if ours := self.owner.share_on(self.engine):
            compose_model.limit(service, ours)
        return decided

    def _prepare_networks(self, model: dict[str, Any], marks: dict[str, str]) -> None:
        """Label those that go with the run. Compose would replace a stranger's with one that has our labels."""
        owner, networks = self.owner, compose_model.created(model, "networks").values()
        for network in networks if owner.gate else compose_model.own_networks(model):
            compose_model.label(network, marks)
        names = [network["name"] for network in networks] if owner.record else []
        found = resources.find(self.engine, "network", names)
        lasting = [n.name for n in found if labels.EXEC not in n.labels and not owner.memos.has(n.removal)]
        for network in networks:
            if network["name"] in lasting:
                compose_model.use_existing(network, network["name"])

    def _prepare_volumes(self, model: dict[str, Any], project: Project) -> None:
        """They are created here, since compose offers to wipe a volume whose labels differ from its model's."""
        with locks.named(f"compose project {project.given}"):
            for key, volume in compose_model.created(model, "volumes").items():
                compose_model.use_existing(volume, project.use_volume(key, compose_model.as_volume(volume)))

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

    def _must_be_free(self, wanted: str) -> None:
        """For a container_name, where no gate maps it. Scripts use that name, and would reach the other container."""
        holders = [c for c in self.engine.inspect([wanted]) if c.name == wanted and not self.owner.is_own(c.labels)]
        for holder in holders:
            if not neighbours.reclaim(self.engine, holder, self.owner):
                raise Clash(
                    f"{labels.owner(holder.labels)} has a container {wanted}.",
                    "Only the gate can keep equal names apart. Drop the container_name, or put the job's id in it.",
                )


def _steady(marks: dict[str, str], earlier: list[Container]) -> dict[str, str]:
    """Compose recreates what has new labels, so what this job already runs on the same GPUs keeps its owner."""
    if earlier and marks.get(labels.DEVICES) in (None, earlier[0].labels.get(labels.DEVICES)):
        return {name: earlier[0].labels.get(name, value) for name, value in marks.items()}
    return marks
