"""A request to create a container: fenced, labelled, held to the job's share, and named apart from other jobs'."""

import os
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from pathlib import Path

from aicrun import messages
from aicrun.containers import daemon, labels, neighbours, resources, squash
from aicrun.containers.api import Answer
from aicrun.containers.confinement import Confinement
from aicrun.containers.gate import address, builders, documents, names, notices, sysfs
from aicrun.containers.gate.docker_spec import DockerSpec
from aicrun.containers.gate.libpod_spec import LibpodSpec
from aicrun.containers.gate.view import JobView
from aicrun.containers.gate.wire import Call
from aicrun.containers.images.store import Store
from aicrun.errors import Clash, Refusal
from aicrun.probe import Probe
from aicrun.schedulers.slurm import place

Spec = DockerSpec | LibpodSpec
_CREATION_TAKES = 30  # at most. Meanwhile its name is taken, though it cannot be inspected


def create(call: Call, view: JobView) -> Answer:
    document = documents.parse(call.body())
    name = documents.field(document, "name", str) if call.is_libpod else call.parameter("name")
    if builders.is_builder(name):
        return call.send()
    _must_be_ours(call)
    spec: Spec = LibpodSpec(document) if call.is_libpod else DockerSpec(document)
    by_adapter = spec.labels.pop(labels.FENCED, None)
    if not by_adapter:
        _fence(spec, view)
    if spec.labels.get(labels.EXEMPT) != "all":
        _complete(spec, view)
    spec.resolve(view.container_name, view.network_name)
    resources.use_volumes(view.gate.engine, spec.volumes(), labels.kept(view.owner.context.labels), view.owner)

    def send_as(engines_name: str) -> Answer:
        if engines_name != name:
            spec.answer_to(names.in_project(name.lstrip("/"), spec.labels))
        if call.is_libpod:
            document["name"] = engines_name
        elif engines_name != call.parameter("name"):
            call.set_parameter("name", engines_name)
        return call.send(document)

    scope = None if by_adapter == "fixed" else spec.labels.get(labels.SCOPE, view.scopes[0])
    try:
        answer = named(name, spec.labels, scope, send_as, view)
    except Clash as clash:
        notices.send(notices.CLASH, str(clash), name)
        raise
    if answer.is_ok and not name:
        view.unnamed.add(answer.json()["Id"])
    return view.unmapped(answer)


def named(
    name: str, marks: Mapping[str, str], scope: str | None, send_as: Callable[[str], Answer], view: JobView
) -> Answer:
    """The engine decides who gets a name first. The second gets the suffix of `scope`, or with none, a Clash."""
    if scope and (meant := names.in_project(name, marks)) != name:
        return send_as(meant + names.suffix(scope))
    if name and (ours := view.mapped_container(name)):
        return send_as(ours.name)  # the engine says that this is taken, though the other job may have gone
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


def _must_be_ours(call: Call) -> None:
    """An sbatch that has passed the shims by takes our address into a job with other GPUs."""
    pid = daemon.peer_of(call.client)
    theirs, ours = pid and place.from_cgroup(Probe(), pid), place.from_cgroup(Probe())
    if theirs and not (ours and ours.job == theirs.job):
        raise Refusal(
            f"this client is in job {theirs.job}, but DOCKER_HOST leads to the exec of another.",
            "Put `aicrun exec --` in front of it.",
        )


def _fence(spec: Spec, view: JobView) -> None:
    owner, engine, decided = view.owner, view.gate.engine, None
    for name in [name for name in spec.labels if labels.is_reserved(name)]:
        del spec.labels[name]
    if not owner.exempts(spec.labels, f"the container from {spec.image}"):
        request = daemon.request_on(engine)
        spec.read(request)
        decided = owner.decide(request)
        spec.apply(decided)
        if confinement := owner.confinement(decided):
            spec.confine(confinement)
    owner.before_create(engine, gpus=False)
    spec.labels |= owner.labels_for(decided, detaches=False)
    del spec.labels[labels.FENCED]


def _complete(spec: Spec, view: JobView) -> None:
    """What the adapters for command lines leave to the gate."""
    owner = view.owner
    if labels.CONFINED in spec.labels:
        gpus = filter(None, map(owner.machine.by_node, spec.labels.get(labels.DEVICES, "").split()))
        spec.confine(Confinement.here([node for gpu in gpus for node in (gpu.device, gpu.card)]))
        sysfs.make_writable(spec, Path(view.gate.path).parent)
    if ours := owner.share_on(view.gate.engine):
        spec.limit(ours)
    if owner.record:  # compose adds binds of its own, for secrets and configs
        squash.prepare_binds(owner.record, (source for source in spec.binds().values() if source.startswith("/")))
    for name in Store(view.gate.engine, view.api).toolkit_variables(spec.image) if owner.machine.total else ():
        if name not in spec.variables():
            spec.set_variable(name, "none")
    _lend_gate(spec, view)


def _lend_gate(spec: Spec, view: JobView) -> None:
    """In place of the engine's socket, so that the containers which this one starts are fenced too."""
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
        spec.bind(gate.path, target)
    if replaced and daemon.authorization_plugins(gate.engine):  # The plugin must see a bind that it may deny.
        spec.bind(replaced, "/.engine.sock")
    for name, value in list(spec.variables().items()):
        if value == gate.address and gate.path not in lent:  # as `-e DOCKER_HOST` passes it
            spec.set_variable(name, f"unix://{lent[0]}" if lent else gate.upstream)
    if lent:
        notices.send(notices.SIBLINGS)
    if lent and labels.LASTS in spec.labels:
        advice = "Start it from the batch script if later steps need that, or set gate = false."
        view.owner.once("lent", "this container reaches the engine only until its step ends.", advice)
