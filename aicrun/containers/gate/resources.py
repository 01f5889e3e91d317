"""Answer requests about networks and volumes, and those that list or prune.

A network's name is mapped, since two jobs' containers on one network would answer to the same names. A volume's is not,
since volumes are how jobs share data.
"""

import json
from collections.abc import Callable, Iterable
from ipaddress import ip_network
from typing import Any, NoReturn

from aicrun import locks, text, trace
from aicrun.containers import labels, neighbours
from aicrun.containers.engine import Answer, Container
from aicrun.containers.gate import names, sockets, specs
from aicrun.containers.gate.specs import Document
from aicrun.containers.gate.view import Hidden, JobView, as_listed, labels_of, not_found, skipped
from aicrun.containers.gate.wire import Call
from aicrun.containers.neighbours import Resource
from aicrun.errors import Clash, Refusal

Filters = dict[str, list[str]]


def list_containers(call: Call, view: JobView) -> Answer:
    """List the containers, without those that are hidden from the job. Whoever asks by name means their own."""
    filters = in_engines_names(call, view)
    limit = call.parameter("limit")
    latest = int(limit) if text.is_number(limit) and int(limit) else None
    if latest:  # `docker ps -l`, where the latest may be one that is left out
        call.set_parameter("limit", None)
        call.set_parameter("all", "1")
    only_own = "name" in filters or latest

    def is_hidden(entry: Document) -> bool:
        return bool(only_own and view.owner.is_foreign(labels_of(entry))) or view.hides(as_listed(entry))

    return _without(call.send(), is_hidden, view, latest)


def list_networks(call: Call, view: JobView) -> Answer:
    in_engines_names(call, view)
    return _without(call.send(), view.hides_network, view)


def list_volumes(call: Call, view: JobView) -> Answer:
    """List the volumes, without those by which jobs hold the names of compose projects."""
    answer = call.send()
    if not answer.is_ok or labels.STACK.encode() not in answer.body:
        return answer
    document = answer.json()
    document["Volumes"] = [entry for entry in document["Volumes"] if labels.STACK not in (entry["Labels"] or ())]
    return answer._replace(body=json.dumps(document).encode())


def _without(answer: Answer, is_hidden: Callable[[Document], bool], view: JobView, most: int | None = None) -> Answer:
    if answer.is_ok:
        shown = [entry for entry in answer.json() or () if not is_hidden(entry)]
        answer = answer._replace(body=json.dumps(shown[:most]).encode())
    return view.unmapped(answer)


def filters_of(call: Call) -> Filters:
    """Return a request's filters. Each comes as a list of values, or as an object with those as its keys."""
    written = specs.parse(call.parameter("filters").encode() or b"{}")
    return {key: [str(value) for value in values or ()] for key, values in written.items()}


def in_engines_names(call: Call, view: JobView) -> Filters:
    """Put the engine's names into a request's filters, and return the filters as they came."""
    filters = filters_of(call)
    suffixes = "|".join(map(names.suffix, view.scopes))
    changed: Filters = {}
    if any(pattern.endswith("$") for pattern in filters.get("name", ())):
        changed["name"] = [f"{name[:-1]}({suffixes})?$" if name.endswith("$") else name for name in filters["name"]]
    lookups = {"network": view.network_name, **dict.fromkeys(("container", "since", "before"), view.container_name)}
    for key in lookups.keys() & filters.keys():
        changed[key] = [_ours(name, lookups[key], view) for name in filters[key]]
    if filters | changed != filters:
        call.set_parameter("filters", json.dumps(filters | changed))
    return filters


def _ours(name: str, lookup: Callable[[str], str], view: JobView) -> str:
    """Return the engine's name for ours. If another job has that name, it is the one that ours would get."""
    try:
        return lookup(name)
    except Hidden:
        return names.mapped(name, view.scopes)[0]


def prune(call: Call, view: JobView) -> Answer:
    """Prune containers, networks or volumes, as far as they are the job's."""
    filters, reports, kind = filters_of(call), [], call.path.split("/")[1].removesuffix("s")
    for key, value in neighbours.prepare_prune(view.gate.engine, kind, filters, view.owner):
        call.set_parameter("filters", json.dumps(filters | {key: [*filters.get(key, ()), value]}))
        if not (answer := call.send()).is_ok:
            return answer
        reports.append(answer.json())
    return view.unmapped(Answer.of(answer.status, _summed(reports)))


def prune_volumes(call: Call, view: JobView) -> Answer:
    given = filters_of(call)
    if not (answer := prune(call, view)).is_ok:
        return answer
    removed = neighbours.prune_unlabelled_volumes(view.gate.engine, given, view.owner)
    report = [{"Id": name} for name in removed] if call.is_libpod else {"VolumesDeleted": removed}
    return Answer.of(answer.status, _summed([answer.json(), report]))


def _summed(reports: Iterable[object]) -> object:
    """Add up the reports of a prune's passes.

    Docker's are lists and a size under keys, and podman's are plain lists.
    """
    total: Document = {}
    for report in reports:
        for key, value in (report if isinstance(report, dict) else {"": report}).items():
            total[key] = total[key] + value if total.get(key) and value else total.get(key) or value
    return (total[""] or []) if "" in total else total


def create_network(call: Call, view: JobView) -> Answer:
    """Create a network that goes with the run, under a name of the job's own."""
    document = specs.parse(call.body())
    name, marks = specs.field(document, "Name", str), specs.section(document, "Labels")
    if not marks.pop(labels.FENCED, None):
        view.owner.before_create(view.gate.engine, gpus=False, networks=True)
        marks |= view.labels_for(marks)
    with locks.acquire_or_go_on(f"network {name}"):  # Older engines let two that are created at once have one name.
        try:
            document["Name"] = view.network_name(name)
        except Hidden:
            [document["Name"]] = names.mapped(name, [marks.get(labels.SCOPE, view.scopes[0])])
        answer = call.send(document)
    if not answer.is_ok:
        with trace.ignoring(ValueError):  # The engine has said what is wrong with the subnet.
            _must_not_overlap(document, view)
    return view.unmapped(answer)


def _must_not_overlap(document: Document, view: JobView) -> None:
    wanted = _subnets_of(document)
    for other in view.get("/networks") or ():
        if view.hides_network(other) and any(a.overlaps(b) for a in wanted for b in _subnets_of(other)):
            held = f"{labels.owner(labels_of(other))} has its subnet"
            _raise_clash(
                Clash(f"network {document['Name']} was not created: {held}.", "Let the engine choose the subnet.")
            )


def _subnets_of(network: Document) -> list[Any]:
    pools = specs.items(specs.field(network, "IPAM", dict), "Config", dict)
    return [ip_network(subnet, strict=False) for pool in pools if (subnet := specs.field(pool, "Subnet", str))]


def _raise_clash(clash: Clash) -> NoReturn:
    sockets.notify(sockets.CLASH, str(clash), "a network")
    raise clash


def serve_network(call: Call, view: JobView, word: str, verb: str) -> Answer:
    """Answer a request about one network."""
    if (found := view.network(word)) is None:
        return not_found(call, "network", word)
    network = Resource.inspected("network", found)
    call.path = f"/networks/{network.id}/{verb}".rstrip("/")  # Unlike a name, an id cannot change hands.
    if call.method == "DELETE":
        if neighbours.passes_over_resource(view.gate.engine, network, view.owner):
            return skipped(call)
    elif call.method != "GET" and view.hides_network(found):
        raise Refusal(f"will not change network {network.name}: it belongs to {labels.owner(network.labels)}.")
    if verb not in ("connect", "disconnect"):
        return view.unmapped(call.send())
    document = specs.parse(call.body())
    name = specs.field(document, "Container", str)
    is_forced = verb == "disconnect" and not call.is_libpod and specs.field(document, "Force", bool)
    if is_forced and (endpoint := _stale_endpoint(name, found, view)):
        return view.unmapped(call.send(document | {"Container": endpoint}))
    if (container := view.container(name)) is None:
        return not_found(call, "container", name)
    if labels.SCOPE in container.labels or not view.owner.is_own(network.labels):
        neighbours.judge(view.gate.engine, container, verb, view.owner)
    document["Container"] = container.id
    if verb == "connect":
        _join(container, network.name, document if call.is_libpod else specs.section(document, "EndpointConfig"), view)
    return view.unmapped(call.send(document))


def _stale_endpoint(name: str, network: Document, view: JobView) -> str:
    """Return the name under which Docker is to look for a container's endpoint, or nothing if the container exists.

    Unless the network lists one, it is a name that no other job can take meanwhile.
    """
    candidates = [*names.mapped(name, view.scopes), name]
    try:
        if view.container(name):
            return ""
    except Hidden:
        return candidates[0]
    listed = [endpoint.get("Name") for endpoint in (network.get("Containers") or {}).values()]
    return next((candidate for candidate in candidates if candidate in listed), candidates[0])


def _join(container: Container, network: str, endpoint: Document, view: JobView) -> None:
    """Check the names that a container will have on a network, and add the one that its job knows it by."""
    wanted = names.claims_on_network(container, network, specs.items(endpoint, "Aliases", str))
    if wanted and (clash := names.find_clash(container, wanted, view.rivals())):
        _raise_clash(clash)
    if wanted and names.as_given(container) != container.name:
        specs.add(endpoint, "Aliases", [names.as_given(container)])


def create_volume(call: Call, view: JobView) -> Answer:
    """Create a volume, labelled as the job's."""
    document = specs.parse(call.body())
    specs.section(document, "Labels").update(labels.lasting(view.owner.context.labels))
    return call.send(document)


def remove_volume(call: Call, view: JobView) -> Answer | None:
    """Answer a request to remove a volume. Return None if it is to be passed on."""
    if (said := view.get(call.path)) is None:
        is_tolerated = call.flag("force") and not call.is_libpod
        return skipped(call) if is_tolerated else not_found(call, "volume", call.path.removeprefix("/volumes/"))
    volume = Resource.inspected("volume", said)
    return skipped(call) if neighbours.passes_over_resource(view.gate.engine, volume, view.owner) else None
