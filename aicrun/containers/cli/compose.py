"""Compose, as an adapter round the fence. Compose resolves its own model, and runs a fenced copy of it."""

import json
import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from aicrun import fs, locks, options, programs, text, trace
from aicrun.containers import daemon, facts, labels, neighbours, share
from aicrun.containers.cli import docker, parsing
from aicrun.containers.cli.parsing import Command
from aicrun.containers.engine import Container, Engine
from aicrun.containers.fence import Fence
from aicrun.containers.gate.names import COMPOSE_PROJECT
from aicrun.containers.images import pins
from aicrun.containers.images.store import Store
from aicrun.containers.neighbours import Resource
from aicrun.containers.owner import Launch, Owner
from aicrun.containers.privileged import SECURITY_OPTIONS, Confinement
from aicrun.containers.request import Request, Volume, is_steering, resolved
from aicrun.containers.share import Share
from aicrun.errors import Clash, Refusal
from aicrun.options import Grammar, Option

# MOVED:
# Reading and editing a resolved compose model. Nothing here does I/O.


Node = dict[str, Any]


def read(service: Node, request: Request, extra: Mapping[str, str]) -> None:
    """Move whatever asks for GPUs from the service into the request."""

    def take(holder: Node, key: str, taken: Callable[[Any], bool]) -> None:
        if key in holder:
            holder[key] = [entry for entry in holder[key] if not taken(entry)]

    def reservation(entry: Node, *implied: str) -> bool:
        capabilities, count = [*entry.get("capabilities", ()), *implied], str(entry.get("count", "all"))
        return request.reservation(entry.get("driver", ""), capabilities, entry.get("device_ids", []), count)

    take(service, "devices", lambda e: request.device(e if isinstance(e, str) else resolved(e["source"])))
    take(service, "volumes", lambda entry: request.mount(entry.get("type", ""), entry.get("source", "")))
    take(service, "device_cgroup_rules", request.cgroup_rule)
    take(service, "group_add", lambda name: request.group(str(name)))
    take(service, "gpus", lambda entry: reservation(entry, "gpu"))
    take(service.get("deploy", {}).get("resources", {}).get("reservations", {}), "devices", reservation)
    if request.runtime(service.get("runtime", "")):
        del service["runtime"]
    request.privileged = bool(service.get("privileged"))
    request.annotations(service.get("annotations", {}))
    policy = service.get("deploy", {}).get("restart_policy")
    request.placement(
        restart=service.get("restart", "") if policy is None else policy.get("condition", ""),
        cgroup_parent=service.get("cgroup_parent", ""),
        cgroup_namespace=service.get("cgroup", ""),
    )
    environment = service.get("environment", {})
    steering = {name: environment.pop(name) for name in list(environment) if is_steering(name)}
    request.variables({name: value for name, value in steering.items() if value is not None} | dict(extra))


def apply(service: Node, decided: Fence, engine: Engine) -> None:
    service["devices"] = [*service.get("devices", ()), *(f"{device}:{device}" for device in decided.devices)]
    if decided.uuids:
        reservations = service.setdefault("deploy", {}).setdefault("resources", {}).setdefault("reservations", {})
        wanted = {"driver": "nvidia", "device_ids": list(decided.uuids), "capabilities": ["gpu", *decided.capabilities]}
        reservations.setdefault("devices", []).append(wanted)
    groups = ["keep-groups"] if engine.rootless and decided.gids else map(str, decided.gids)
    service["group_add"] = list(dict.fromkeys([*map(str, service.get("group_add", ())), *groups]))
    service["environment"] = service.get("environment", {}) | decided.env
    service["privileged"] = decided.privileged


def confine(service: Node, confinement: Confinement) -> None:
    service["cap_add"], service["cap_drop"] = ["ALL"], []
    more = {
        "security_opt": [*SECURITY_OPTIONS, "systempaths=unconfined"],
        "devices": [f"{path}:{path}" for path in confinement.devices if ":" not in path],
        "device_cgroup_rules": list(confinement.rules),
    }
    for key, entries in more.items():
        present = service.get(key, [])
        service[key] = present + [entry for entry in entries if entry not in present]


def limit(service: Node, ours: Share) -> None:
    """Compose has no word for memory nodes, which the gate adds."""
    resources = service.get("deploy", {}).get("resources", {})
    memory = resources.get("limits", {}).pop("memory", 0) or service.get("mem_limit", 0)
    reserved = resources.get("reservations", {}).pop("memory", 0) or service.get("mem_reservation", 0)
    sizes = map(share.size, (memory, service.get("memswap_limit", 0), reserved))
    granted = ours.narrowed(Share(share.numbers(service.get("cpuset", "")), (), *sizes))
    keys = ("cpuset", "mem_limit", "memswap_limit", "mem_reservation")
    for key, value in zip(keys, (share.listed(granted.cpus), *granted[2:]), strict=True):
        if value:
            service[key] = value
    if "limits" in resources and granted.memory:  # compose wants the two to agree
        resources["limits"]["memory"] = str(granted.memory)


def label(node: Node, marks: Mapping[str, str]) -> None:
    node["labels"] = {**node.get("labels", {}), **marks}


def rename(model: Node, project: str, *, networks: bool) -> None:
    """Give the project another name. Images keep theirs, so that an earlier build counts."""
    for key, network in _managed(model, "networks").items():
        if networks and network["name"] == f"{model['name']}_{key}":
            network["name"] = f"{project}_{key}"
    for name, image in built_images(model).items():
        model["services"][name]["image"] = image
    model["name"] = project


def built_images(model: Node) -> dict[str, str]:
    """Return the image of each service that says how to build it."""
    services = model.get("services", {}).items()
    return {name: node.get("image", f"{model['name']}-{name}") for name, node in services if "build" in node}


def _managed(model: Node, kind: str) -> dict[str, Node]:
    """Return the networks or volumes that compose would create and remove, by their keys."""
    return {key: node for key, node in model.get(kind, {}).items() if not node.get("external")}


def own_networks(model: Node) -> list[Node]:
    """Return those that are named after the project. The user has named the others, perhaps to share them."""
    return [node for key, node in _managed(model, "networks").items() if node["name"] == f"{model['name']}_{key}"]


def as_volume(node: Node) -> Volume:
    """In a resolved model every dollar sign is doubled."""
    options, marks = (
        {key: str(value).replace("$$", "$") for key, value in node.get(section, {}).items()}
        for section in ("driver_opts", "labels")
    )
    return Volume(node["name"], node.get("driver", ""), options, marks)


def use_existing(node: Node, name: str) -> None:
    """Have compose use this network or volume as it is, and never create it anew."""
    node.clear()
    node |= {"name": name, "external": True}


def mention(model: Node, services: list[str]) -> None:
    """Name the services that this command does not start, or compose would take their containers for orphans."""
    for name in services:
        model["services"].setdefault(name, {"image": "scratch", "profiles": ["aicrun-not-started"]})


# MOVED:
# What a compose project and its volumes are called on an engine that others use too.
#
# Each keeps its own name unless somebody else holds that, and a job stays with the name that it has got.


# Creating a volume is the one step that any user can take on an engine, and that only the first one wins.
_CLAIM = "aicrun-project-"
_FOLDER, _VOLUME = f"{COMPOSE_PROJECT}.working_dir", "com.docker.compose.volume"


class _Worktree(NamedTuple):
    path: str


def worktree_of(folder: str, owner: Owner) -> str:
    """Return the run's worktree if the folder lies in it, and else nothing."""
    own = owner.record and owner.record.try_read("worktree", _Worktree)  # exec has not set the variable for itself.
    worktree = own.path if own else os.environ.get("AICRUN_WORKTREE", "")
    return worktree if worktree and Path(folder).resolve().is_relative_to(Path(worktree).resolve()) else ""


class Project:
    """`given` is its name as its files have it. `name` is the one that `take_name` has got for it."""

    def __init__(self, given: str, folder: str, engine: Engine, owner: Owner, *, detaches: bool) -> None:
        self.given = self.name = given
        self.folder, self.engine, self.owner = os.path.realpath(folder), engine, owner
        self.marks = owner.labels_for(None, detaches=detaches)
        self.marks.pop(labels.FENCED, None)
        self.containers: list[Container] = []  # the job's own
        self.worktree = worktree_of(folder, owner)

    def take_name(self) -> None:
        owner = self.owner
        names = [self.given, *(f"{self.given}-{scope}" for scope in reversed(owner.context.scopes))]
        chosen = [name for name in names if owner.facts.has(f"project {name}")]
        for name in chosen[:1] or names:
            if (holder := self._holder(name, is_chosen=bool(chosen)) or self._claim(name)) is None:
                break
        else:
            raise Clash(
                f"{holder} has taken the compose project {name} since this job last used it.",
                "Give the project a name of its own: COMPOSE_PROJECT_NAME=NAME-$SLURM_JOB_ID",
            )
        self.name = name
        owner.facts.add(f"project {name}", self.marks)
        owner.facts.add(facts.COMPOSE_BY_NAME)
        if name != self.given and not chosen:
            self._hide_namesakes()
            advice = "Run later compose commands under exec too, or with -p."
            owner.note_once(name, f"the compose project {self.given} is taken on this node, so ours is {name}.", advice)

    def _holder(self, name: str, *, is_chosen: bool) -> str | None:
        """Return who else has a project of this name, if anybody has."""
        owner, label = self.owner, f"{COMPOSE_PROJECT}={name}"
        found = self.engine.containers(label)
        self.containers = [container for container in found if owner.is_own(container.labels)]
        others = [c.labels for c in found if c not in self.containers and not neighbours.reclaim(self.engine, c, owner)]
        if owner.gate and is_chosen:  # The script itself may have added some, and the gate spares them in any case.
            others = [marks for marks in others if labels.SCOPE in marks]
        if not owner.gate:  # Nothing else would keep `down` from removing these.
            networks = neighbours.labelled_resources(self.engine, "network", label)
            others += [network.labels for network in networks if not owner.is_own(network.labels)]
        if author := owner.facts.other_author(f"project {name}"):
            others.append(author)
        return labels.owner(others[0]) if others else None

    def _claim(self, name: str) -> str | None:
        """Hold the name until this exec's containers go. Return who has been quicker, if anybody has."""
        owner, engine, claim = self.owner, self.engine, _CLAIM + name
        found = neighbours.find_resources(engine, "volume", [claim])
        if found and owner.is_foreign(found[0].labels) and labels.has_ended(found[0].labels, owner.context.settings):
            engine.call("volume", "rm", claim)
            found = []
        if not found:
            owner.before_create(engine, gpus=False, networks=True)
            engine.call("volume", "create", *labels.as_options(self.marks | {labels.STACK: self.given}), claim)
            found = neighbours.find_resources(engine, "volume", [claim])
        return next((labels.owner(volume.labels) for volume in found if not owner.is_own(volume.labels)), None)

    def _hide_namesakes(self) -> None:
        """Keep names such as NAME-db-1 and NAME_default from leading the job into the other project."""
        label = f"{COMPOSE_PROJECT}={self.given}"
        for container in self.engine.containers(label):
            neighbours.hide(container, self.owner)
        for network in neighbours.labelled_resources(self.engine, "network", label):
            self.owner.facts.add(network.removal)

    def use_volume(self, key: str, volume: Volume) -> str:
        """Create the volume if it is missing, and return the name that it has for this job."""
        owner, marks = self.owner, labels.lasting(self.marks)
        if volume.name == f"{self.given}_{key}":
            volume = volume._replace(name=next(self._names_of(key))[0])
            if self.worktree:
                owner = owner.of_worktree()
                owner.before_create(self.engine, gpus=False, networks=True)
                marks = self.marks | owner.context.labels | {labels.SCOPE: self.marks[labels.SCOPE]}
            elif volume.name != f"{self.given}_{key}":
                said = f"the volume {self.given}_{key} is taken on this node, so ours is {volume.name}."
                owner.note_once(volume.name, said)
        marks |= {COMPOSE_PROJECT: self.given, _VOLUME: key}
        neighbours.use_volumes(self.engine, [volume], marks, owner)
        return volume.name

    def removable_volumes(self, names: Mapping[str, str]) -> list[str]:
        """Return what `down -v` may remove. `names` has the volumes' names by their keys, as the files give them."""
        found = [name for container in self.containers for name in neighbours.anonymous_volumes(container)]
        for key, name in names.items():
            if name == f"{self.given}_{key}":
                volumes = (volume for _, volume in self._names_of(key))
            else:
                volumes = (volume for volume in neighbours.find_resources(self.engine, "volume", [name]))
            # If one is spared, the job goes on to the next name, and must not find old data there either.
            first = next((volume for volume in volumes if not (volume and self._passes_over(volume))), None)
            found += [first.name] if first else []
        return found

    def _passes_over(self, volume: Resource) -> bool:
        """Return whether `down -v` must spare it. Later jobs in this folder then take it for removed too."""
        is_spared = neighbours.passes_over_resource(self.engine, volume, self.owner)
        if is_spared and not self.worktree and self.owner.facts.has(volume.removal):
            self.owner.facts.add_lasting(f"volumes/{volume.name}", self._removal_of(volume))
        return is_spared

    def _removal_of(self, volume: Resource) -> str:
        return f"{self.folder} has removed the one of {volume.created}"

    def volumes_on_engine(self) -> dict[str, str]:
        """Return the names of the project's volumes by their keys, for a command that has no compose file."""
        found = neighbours.labelled_resources(self.engine, "volume", f"{COMPOSE_PROJECT}={self.given}")
        return {key: f"{self.given}_{key}" for volume in found if (key := volume.labels.get(_VOLUME))}

    def _names_of(self, key: str) -> Iterator[tuple[str, Resource | None]]:
        """Yield the names that this job may use for a volume, best first, each with the volume if that exists."""
        of_folder = [] if self.worktree else [f"-{text.checksum(f'{os.getuid()} {self.folder}')}"]
        names = [f"{self.given}{end}_{key}" for end in ("", *of_folder, f"-{self.marks[labels.SCOPE]}")]
        existing = {volume.name: volume for volume in neighbours.find_resources(self.engine, "volume", names)}
        for name in sorted(names, key=lambda name: not self.owner.facts.has(neighbours.use_of(name))):
            if name not in existing or name == names[-1] or self._may_use(existing[name]):
                yield name, existing.get(name)

    def _may_use(self, volume: Resource) -> bool:
        owner, maker = self.owner, volume.labels
        if self.worktree or labels.EXEC in maker:  # A worktree's volume goes with its run, and serves no other.
            return labels.EXEC in maker and owner.is_own(maker)
        if owner.facts.has(volume.removal) or maker.get(labels.UID, str(os.getuid())) != str(os.getuid()):
            return False
        if owner.facts.has_lasting(f"volumes/{volume.name}", self._removal_of(volume)):
            return False
        if owner.is_foreign(maker) and not labels.has_ended(maker, owner.context.settings):
            return False
        if owner.facts.has(neighbours.use_of(volume.name)):
            return True
        others = [c for c in neighbours.attached_to(self.engine, volume) if not owner.is_own(c.labels)]
        return all(map(self._is_leftover, others)) and not owner.facts.other_author(neighbours.use_of(volume.name))

    def _is_leftover(self, container: Container) -> bool:
        """Return whether it is a stopped container that compose has made in this folder without aicrun."""
        is_from_here = os.path.realpath(container.labels.get(_FOLDER, "/")) == self.folder
        return is_from_here and container.state != "running" and labels.SCOPE not in container.labels


# MOVED:
# Which of a compose project's images a worktree must build.
#
# Compose takes any image of the right name, but the one on the node may have been built from other sources.


_LABEL = "aicrun.built"  # on an image that we have had built: the user's id and the image's name


class Builds(NamedTuple):
    worktree: str
    engine: Engine
    owner: Owner

    def remember(self, image: str) -> None:
        """Note that `compose build` makes this image, which must then not be built again with other arguments."""
        self.owner.facts.add(f"built {image} in {self.worktree}")

    def force(self, model: dict[str, Any]) -> None:
        """Have compose build each image that may be stale, and free those that earlier such builds have displaced."""
        for name, image in built_images(model).items():
            service, maker = model["services"][name], f"{os.getuid()}/{image}"
            if service.get("pull_policy") == "always" or self._is_from_worktree(image) or self._is_from_registry(image):
                continue
            service["pull_policy"] = "build"
            label(service["build"], {_LABEL: maker})
            # The age spares one that another build has just made, and is about to tag.
            displaced = (f"--filter=label={_LABEL}={maker}", "--filter=until=3s")
            self.engine.call("image", "prune", "--force", *displaced, lengthy=True)

    def _is_from_worktree(self, image: str) -> bool:
        """A job may have several worktrees. An image that it has made in another way counts for the first to ask."""
        facts, first = self.owner.facts, f"{image} was first wanted in {self.worktree}"
        if not facts.has(f"wanted {image}"):
            facts.add(first)
            facts.add(f"wanted {image}")
        was_built = facts.has(f"built {image} in {self.worktree}")
        if was_built and not self.owner.gate:  # Only the gate sees what compose builds.
            return True
        return (was_built or facts.has(first)) and pins.is_pinned(self.engine, self.owner.context.scopes[0], image)

    def _is_from_registry(self, image: str) -> bool:
        """Return whether compose would try to pull it, or would find one that is known to be pulled or pushed."""
        return "/" in image and ((found := Store(self.engine).inspect(image)) is None or bool(found.digests))


CREATING = ("up", "run", "create", "scale", "watch")
_PROJECT_FREE = ("config", "convert", "help", "ls", "publish", "pull", "push", "version")
_SERVICE = "com.docker.compose.service"
_DOWN = Grammar("compose down", valued="rmi t|timeout", flags="dry-run h|help remove-orphans v|volume|volumes")


def prepare(command: Command, head: list[str], arguments: list[str], engine: Engine, owner: Owner) -> Launch:
    leading, rest = parsing.COMPOSE.scan(arguments)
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
        given, operands = parsing.COMPOSE_RUN.scan(rest[1:])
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
            neighbours.remember_anonymous(project.containers, self.owner)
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
                created = _managed(self.model(services), "volumes")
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
        if self.owner.record and (worktree := worktree_of(self.directory, self.owner)):
            images = built_images(self.model([], "--profile=*"))
            for service in images.keys() & set(arguments) or images:
                Builds(worktree, self.engine, self.owner).remember(images[service])

    def create(self, verb: str, arguments: list[str]) -> Launch:
        owner, engine = self.owner, self.engine
        if verb == "run":
            given, operands = parsing.COMPOSE_RUN.scan(arguments)
            targets = operands[:1]
        else:
            given, operands = parsing.COMPOSE_UP.scan_mixed(arguments)
            targets = [operand.partition("=")[0] for operand in operands]
        detaches = verb in ("create", "scale") or options.has(given, "detach", "wait", "no-start")
        detaches &= owner.direct or owner.is_task
        model = self.model(targets)
        project = self.project(model["name"], detaches=detaches)
        existing, stack = project.containers, {labels.STACK: project.given}
        if project.name != project.given:
            rename(model, project.name, networks=not owner.gate)

        wants_gpus = False
        for name, service in model.get("services", {}).items():
            request = daemon.request_on(engine)
            variables: dict[str, str] = {}
            if verb == "run" and [name] == targets:
                given, variables = self._run_options(given, request)
            decided = self._fence(name, service, request, variables)
            wants_gpus |= bool(decided and decided.gpus)
            earlier = [container for container in existing if container.labels.get(_SERVICE) == name]
            label(service, _steady(owner.labels_for(decided, detaches=detaches), earlier) | stack)
            if owner.record and not owner.gate and (wanted := service.get("container_name")):
                self._must_be_free(wanted)
        self._prepare_networks(model, _steady(owner.labels_for(None, detaches=detaches), existing))
        if not self._is_dry_run(given):
            self._prepare_volumes(model, project)
            if project.worktree and not options.has(given, "no-build"):
                Builds(project.worktree, engine, owner).force(model)
        if existing:
            mention(model, self.config("--profile=*", "config", "--services").out.split())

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
        read(service, request, variables)
        decided = self.owner.decide(request, self.engine)
        apply(service, decided, self.engine)
        if confinement := self.owner.confinement(decided):
            confine(service, confinement)
        if ours := self.owner.share_on(self.engine):
            limit(service, ours)
        return decided

    def _prepare_networks(self, model: dict[str, Any], marks: dict[str, str]) -> None:
        """Label those that go with the run. Compose would replace a stranger's with one that has our labels."""
        owner, networks = self.owner, _managed(model, "networks").values()
        for network in networks if owner.gate else own_networks(model):
            label(network, marks)
        names = [network["name"] for network in networks] if owner.record else []
        found = neighbours.find_resources(self.engine, "network", names)
        lasting = [n.name for n in found if labels.EXEC not in n.labels and not owner.facts.has(n.removal)]
        for network in networks:
            if network["name"] in lasting:
                use_existing(network, network["name"])

    def _prepare_volumes(self, model: dict[str, Any], project: Project) -> None:
        """They are created here, since compose offers to wipe a volume whose labels differ from its model's."""
        with locks.named(f"compose project {project.given}"):
            for key, volume in _managed(model, "volumes").items():
                use_existing(volume, project.use_volume(key, as_volume(volume)))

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
