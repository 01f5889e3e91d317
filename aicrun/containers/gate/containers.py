"""Answer requests to create a container, and those about one that exists."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from pathlib import Path

from aicrun import messages, text
from aicrun.containers import daemon, helpers, labels, neighbours, squash
from aicrun.containers.engine import Answer, Container
from aicrun.containers.gate import address, builders, names, sockets, specs
from aicrun.containers.gate.specs import DockerSpec, LibpodSpec
from aicrun.containers.gate.view import JobView, not_found, skipped
from aicrun.containers.gate.wire import Call
from aicrun.containers.images.store import Store
from aicrun.containers.mounts import DaemonView
from aicrun.containers.owner import request_of
from aicrun.containers.privileged import Confinement
from aicrun.errors import AicrunError, Clash, Refusal
from aicrun.gpus.masks import MASKS
from aicrun.probe import Probe
from aicrun.records import files
from aicrun.schedulers.slurm import place

Spec = DockerSpec | LibpodSpec
_CREATION_TAKES = 30  # at most. Meanwhile its name is taken, though it cannot be inspected
_CGROUPS = "/sys/fs/cgroup"
_NETWORK = "/sys/devices/virtual/net"
_OF_LINKS = ("/sys/block", "/sys/class", "/sys/dev")
_LINK_PREFIX, _EMPTY = "cgroup-", "empty"
_OF_COMPOSE = (labels.STACK, labels.OFFERED)  # Its adapter writes these into the model.
_ACTIONS = {  # as refusals name them
    **{verb: verb for verb in ("start", "restart", "stop", "kill", "pause", "unpause", "rename", "update")},
    "exec": "enter",
    "init": "start",
    "": "rm",
    "archive": "write to",
}


def create(call: Call, view: JobView) -> Answer:
    """Create a container: fenced, labelled, held to the job's share, and named apart from other jobs'."""
    document = specs.parse(call.body())
    name = specs.field(document, "name", str) if call.is_libpod else call.parameter("name")
    if builders.is_builder(name):
        return call.send()
    _must_be_ours(call)
    spec: Spec = LibpodSpec(document) if call.is_libpod else DockerSpec(document)
    by_adapter = spec.labels.pop(labels.FENCED, None)
    mentioned = set(spec.labels.pop(labels.MENTIONED, "").split()) if by_adapter else _fence(spec, view)
    if spec.labels.get(labels.EXEMPT) != "all":
        _fence_image(spec, mentioned, view)
        _complete(spec, view)
    spec.resolve(view.container_name, view.network_name)
    neighbours.use_volumes(view.gate.engine, spec.volumes(), labels.lasting(view.owner.context.labels), view.owner)

    def send_as(engines_name: str) -> Answer:
        if engines_name != name:
            spec.answer_to(names.in_project(name.lstrip("/"), spec.labels))
        if call.is_libpod:
            document["name"] = engines_name
        elif engines_name != call.parameter("name"):
            call.set_parameter("name", engines_name)
        return _send_unless_left(call, document, view)

    scope = None if by_adapter == "fixed" else spec.labels.get(labels.SCOPE, view.scopes[0])
    try:
        answer = _send_with_name(name, spec.labels, scope, send_as, view)
    except Clash as clash:
        sockets.notify(sockets.CLASH, str(clash), name)
        raise
    if answer.is_ok and not name:
        view.unnamed.add(answer.json()["Id"])
    return view.unmapped(answer)


def _send_unless_left(call: Call, document: specs.Document, view: JobView) -> Answer:
    """Create a container only for a client that is still there. A teardown ends the client, and then looks once."""
    with view.creating():
        if not call.has_left:
            answer = call.send(document)
            if not (answer.is_ok and call.has_left):
                return answer
            view.remove(Container(answer.json()["Id"], "", {}))
    raise ConnectionAbortedError("the client has left")


def _must_be_ours(call: Call) -> None:
    """Refuse a client in another job. An sbatch that has passed the shims by takes our address to other GPUs."""
    pid = daemon.peer_of(call.client)
    theirs, ours = pid and place.from_cgroup(Probe(), pid), place.from_cgroup(Probe())
    if theirs and not (ours and ours.job == theirs.job):
        raise Refusal(
            f"this client is in job {theirs.job}, but DOCKER_HOST leads to the exec of another.",
            "Put `aicrun exec --` in front of it.",
        )


def _fence(spec: Spec, view: JobView) -> set[str]:
    """Apply the fence and the labels to a request that no adapter has seen. Return the masks that it mentions."""
    owner, engine, decided = view.owner, view.gate.engine, None
    request = daemon.request_on(engine)
    for name in [name for name in spec.labels if labels.is_reserved(name) and name not in _OF_COMPOSE]:
        del spec.labels[name]
    if not owner.exempts(spec.labels, f"the container from {spec.image}"):
        spec.read(request)
        decided = owner.decide(request)
        spec.apply(decided)
        if confinement := owner.confinement(decided):
            spec.confine(confinement)
    owner.before_create(engine, gpus=False)
    spec.labels |= view.labels_for(spec.labels, decided)
    return request.mentioned


def _fence_image(spec: Spec, mentioned: set[str], view: JobView) -> None:
    """Apply the fence to the variables of a fenced request's image.

    If the engine lacks the image, the client pulls it and asks again, and then they are seen.
    """
    own = Store(view.gate.engine, view.api).variables(spec.image) if view.owner.machine.total else None
    if own is None or labels.DEVICES not in spec.labels:
        return
    request, written = request_of(spec.labels), spec.variables()
    request.masks = {name: written[name] for name in MASKS if name in mentioned and name in written}
    request.mentioned, request.present = mentioned, written.keys() & set(MASKS)
    request.image(spec.image, own)
    changes = dict.fromkeys(request.toolkit - written.keys(), "none")
    if own.values.keys() & set(MASKS):
        decided = view.owner.decide(request, quiet=True)
        spec.labels[labels.DEVICES] = " ".join(gpu.device for gpu in decided.gpus)
        changes |= decided.masks
    for name, value in changes.items():
        spec.set_variable(name, value)


def _complete(spec: Spec, view: JobView) -> None:
    """Do what the adapters for command lines leave to the gate."""
    owner = view.owner
    if labels.CONFINED in spec.labels:
        gpus = filter(None, map(owner.machine.by_node, spec.labels.get(labels.DEVICES, "").split()))
        spec.confine(Confinement.here([node for gpu in gpus for node in (gpu.device, gpu.card)]))
        _make_sys_writable(spec, Path(view.gate.path).parent)
    if ours := owner.share_on(view.gate.engine):
        spec.limit(ours)
    if owner.record:  # A client may add binds of its own, which its command line does not show.
        squash.prepare_binds(owner.record, (source for source in spec.binds().values() if source.startswith("/")))
    _lend_gate(spec, view)


def _lend_gate(spec: Spec, view: JobView) -> None:
    """Bind the gate in place of the engine's socket, so that the containers which this one starts are fenced too."""
    gate, lent, replaced = view.gate, [], ""
    engines = os.path.realpath(address.path_of(gate.upstream) or gate.path)
    for target, source in spec.binds().items():
        real = os.path.realpath(source) if source.startswith("/") else ""
        if real in (engines, os.path.realpath(gate.path)):
            lent.append(target)
            replaced = source if real == engines else address.path_of(gate.upstream)
        elif real == os.path.dirname(engines):
            lent.append(os.path.join(target, os.path.basename(engines)))
    for target in lent:
        spec.bind(DaemonView.of(gate.engine).path_of(gate.path) or gate.path, target)
    if replaced and daemon.authorization_plugins(gate.engine):  # The plugin must see a bind that it may deny.
        spec.bind(replaced, "/.engine.sock")
    for name, value in list(spec.variables().items()):
        if value == gate.address and gate.path not in lent:  # as `-e DOCKER_HOST` passes it
            spec.set_variable(name, f"unix://{lent[0]}" if lent else gate.upstream)
    if lent:
        sockets.notify(sockets.SIBLINGS)
    if lent and labels.LASTS in spec.labels:
        advice = "Start it from the batch script if later steps need that, or set gate = false."
        view.owner.warn_once("lent", "this container reaches the engine only until its step ends.", advice)


def _send_with_name(
    name: str, marks: Mapping[str, str], scope: str | None, send_as: Callable[[str], Answer], view: JobView
) -> Answer:
    """Send a request that gives a container a name, and return the answer.

    The engine decides who gets a name first. The second gets the suffix of `scope`, or with none, a Clash.
    """
    if scope and (meant := names.in_project(name, marks)) != name:
        return send_as(meant + names.suffix(scope))
    if name and (ours := view.mapped_container(name)):
        return send_as(ours.name)  # The engine says that this is taken, though the other job may have gone.
    engine, deadline = view.gate.engine, time.monotonic() + _CREATION_TAKES
    while _is_taken(answer := send_as(name), name, view) and time.monotonic() < deadline:
        holder = view.inspect(name)
        if holder is None:
            time.sleep(0.05)
        elif not (view.owner.is_foreign(holder.labels) or neighbours.is_spared(engine, holder, "rm", view.owner)):
            break
        elif not neighbours.reclaim(engine, holder, view.owner):
            held = f"{labels.owner(holder.labels)} has a container {holder.name}"
            if scope is None:
                raise Clash(
                    f"{held}, and later commands that do not go through exec would reach that one.",
                    "Run the whole script under one exec, or put the job's id in the name.",
                )
            neighbours.hide(holder, view.owner)
            [engines_name] = names.mapped(name, [scope])
            messages.note(f"{held}. Under exec that name means ours, which elsewhere is {engines_name}")
            return send_as(engines_name)
    return answer


def _is_taken(answer: Answer, name: str, view: JobView) -> bool:
    """Return whether a request has failed for its name. Podman, and Docker's rename, answer that with a plain 500."""
    if name and answer.status == HTTPStatus.INTERNAL_SERVER_ERROR:
        holder = view.inspect(name)
        return holder is not None and holder.name == name.lstrip("/")
    return bool(name) and answer.status == HTTPStatus.CONFLICT


def serve(call: Call, view: JobView, word: str, verb: str) -> Answer | None:
    """Answer a request about one container. Return None if it is to be passed on."""
    action = _ACTIONS.get(verb) if call.method in ("POST", "PUT", "DELETE") else None
    word, _, link = word.lstrip("/").partition("/")  # A link is named after the container that has it.
    if names.is_id(word) and not (action or verb == "wait"):
        return view.unmapped(call.send()) if verb == "json" else None
    if (container := view.container(word)) is None:
        return skipped(call) if call.is_libpod and call.flag("ignore") else not_found(call, "container", word)
    target = f"{container.name}/{link}" if link else container.id  # Unlike a name, an id cannot change hands.
    call.path = f"/containers/{target}/{verb}".rstrip("/")
    if verb == "json":
        return view.unmapped(call.send())
    # `docker rm -f $(docker ps -aq)` means the user's containers, and so does `docker wait`.
    is_guard = labels.GUARD in container.labels and not view.owner.is_foreign(container.labels)
    if verb == "wait" and (is_guard or neighbours.is_thought_gone(container, view.owner)):
        return Answer.of(HTTPStatus.OK, {"StatusCode": 0})
    if is_guard and action in (*neighbours.ENDING, "pause", "restart"):
        return skipped(call)
    if is_guard or action is None:
        return None
    if action in neighbours.STARTING:
        return _start(call, view, container, action)
    if action in neighbours.ENDING:
        return _end(call, view, container, action)
    neighbours.judge(view.gate.engine, container, action, view.owner)
    change = {"enter": _enter, "update": _update, "rename": _rename}.get(action)
    return change(call, view, container) if change else None


def _end(call: Call, view: JobView, container: Container, action: str) -> Answer | None:
    if action == "rm" and not call.flag("v"):
        neighbours.remember_anonymous([container], view.owner)
    is_spared = neighbours.passes_over(view.gate.engine, container, action, view.owner, force=call.flag("force"))
    return skipped(call) if is_spared else None


def _start(call: Call, view: JobView, container: Container, action: str) -> Answer:
    if len(call.body().strip()) > len("null"):
        raise Refusal("a start request may not carry settings. Give them when the container is created.")
    try:
        neighbours.judge(view.gate.engine, container, action, view.owner)
        _must_not_clash(view, container)
    except AicrunError:
        is_ours = container.labels.get(labels.SCOPE) in view.scopes
        if is_ours and container.state == "created" and container.host_config.get("AutoRemove"):
            view.remove(container)  # The engine does so after a failed start, and its client waits for that.
        raise
    with _with_cgroup(container, view):
        answer = call.send()
    if answer.status == HTTPStatus.INTERNAL_SERVER_ERROR:
        _must_not_clash(view, container)  # Another job may have taken its port just now.
    return view.unmapped(answer)


def _must_not_clash(view: JobView, container: Container) -> None:
    """Raise Clash if another job's container has what this one needs, and tell exec, which then fails the run."""
    if wanted := names.claims_of(container, has_own_ports=view.owner.context.has_ports):
        name = "" if container.id in view.unnamed else container.name
        what = text.digest(repr((name, container.config.get("Image"), container.config.get("Cmd"))))
        if clash := names.find_clash(container, wanted, view.rivals()):
            sockets.notify(sockets.CLASH, str(clash), what)
            raise clash
        if names.published_ports(container):  # The script may have fallen back on another port.
            sockets.notify(sockets.NO_CLASH, about=what)


def _enter(call: Call, view: JobView, container: Container) -> Answer:
    document = specs.parse(call.body())
    masks = view.owner.masks_within(container, specs.variables_of(document))
    specs.set_variables(document, masks | view.owner.before_enter(view.gate.engine, container))
    return call.send(document)


def _update(call: Call, view: JobView, container: Container) -> Answer | None:
    """Hold the limits that an update names to the job's share. The others stay as they are."""
    ours = view.owner.share_on(view.gate.engine)
    if ours is None or call.is_libpod:
        return None
    document = specs.parse(call.body())
    granted = specs.limits_within(ours, document)
    return call.send(document | {key: value for key, value in granted.items() if document.get(key)})


def _rename(call: Call, view: JobView, container: Container) -> Answer:
    def send_as(name: str) -> Answer:
        call.set_parameter("name", name)
        return call.send()

    scope = container.labels.get(labels.SCOPE, view.scopes[0])
    return view.unmapped(_send_with_name(call.parameter("name"), container.labels, scope, send_as, view))


def _make_sys_writable(spec: Spec, folder: Path) -> None:
    """Give a confined container a writable /sys and cgroup, as --privileged does and no other option can.

    A bind of the host's /sys would show the host's network devices, and let a Docker in the container move its own
    containers out of the cgroup that keeps them from foreign GPUs. So /sys is bound in parts, and the cgroup by itself.
    That is named after the container, which has no id yet, so its source is a link that is aimed at each start.
    """
    taken = [Path(target) for target in spec.binds()]
    spared = [_CGROUPS, *_OF_LINKS, *([] if spec.has_host_network else [_NETWORK])]
    for part in _parts("/sys", spared):
        if not any(Path(part).is_relative_to(target) for target in taken):
            spec.bind(part, part, recursive=False)
    if not any(Path(_CGROUPS).is_relative_to(target) for target in taken):
        link = folder / f"{_LINK_PREFIX}{files.new_token()}"
        _aim_at_nothing(link)
        spec.bind(str(link), _CGROUPS)


@contextlib.contextmanager
def _with_cgroup(container: Container, view: JobView) -> Iterator[None]:
    """Aim a confined container's link at its cgroup while it is started.

    The cgroup exists only while the container runs, and `docker cp` needs the source at other times too.
    """
    mounts = container.host_config.get("Mounts") or () if labels.CONFINED in container.labels else ()
    link = next((Path(mount["Source"]) for mount in mounts if mount["Target"] == _CGROUPS), None)
    if link is None or not link.name.startswith(_LINK_PREFIX):
        yield
        return
    is_systemds = view.get("/info")["CgroupDriver"] == "systemd"
    own = f"system.slice/docker-{container.id}.scope" if is_systemds else f"docker/{container.id}"
    # The engine wants to see the source before it makes the cgroup, and then takes over the one that it finds.
    _as_root(view, "mkdir", "-p", f"{helpers.TREE}/{own}")
    _aim(link, f"{_CGROUPS}/{own}")
    try:
        yield
    finally:
        _aim_at_nothing(link)
        if "populated 0" in Probe().read_or(f"{_CGROUPS}/{own}/cgroup.events"):  # The start has failed before that.
            _as_root(view, "rmdir", f"{helpers.TREE}/{own}")


def _as_root(view: JobView, *command: str) -> None:
    helpers.run(view.gate.engine, _CGROUPS, command, *labels.as_options(view.owner.context.labels))


def _parts(folder: str, spared: list[str]) -> Iterator[str]:
    """Yield the folders to bind. Other file systems that are mounted in /sys are not in a privileged container's."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.path in spared or not entry.is_dir(follow_symlinks=False):
            continue
        if any(path.startswith(f"{entry.path}/") for path in spared):
            yield from _parts(entry.path, spared)
        elif entry.stat().st_dev == os.stat("/sys").st_dev:
            yield entry.path


def _aim_at_nothing(link: Path) -> None:
    (link.parent / _EMPTY).mkdir(parents=True, exist_ok=True)
    _aim(link, _EMPTY)


def _aim(link: Path, target: str) -> None:
    draft = link.with_name(f".{files.new_token()}")
    draft.parent.mkdir(mode=0o700, exist_ok=True)
    draft.symlink_to(target)
    draft.replace(link)
