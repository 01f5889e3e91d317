"""Requests about networks. Two jobs' containers on one network would answer to the same names."""

from http import HTTPStatus
from ipaddress import ip_network
from typing import Any, NoReturn

from aicrun import locks, trace
from aicrun.containers import labels, neighbours, resources
from aicrun.containers.api import Answer
from aicrun.containers.engine import Container
from aicrun.containers.gate import claims, documents, names, notices
from aicrun.containers.gate.view import Hidden, JobView, labels_of
from aicrun.containers.gate.wire import Call
from aicrun.containers.resources import Resource
from aicrun.errors import Clash, Refusal


def create(call: Call, view: JobView) -> Answer:
    document = documents.parse(call.body())
    name, marks = documents.field(document, "Name", str), documents.section(document, "Labels")
    if labels.FENCED not in marks:
        view.owner.before_create(view.gate.engine, gpus=False, networks=True)
        marks |= view.owner.labels_for(None, detaches=False)
    del marks[labels.FENCED]
    with locks.named(f"network {name}"):  # Older engines let two that are created at once have one name.
        try:
            document["Name"] = view.network_name(name)
        except Hidden:
            [document["Name"]] = names.mapped(name, [marks.get(labels.SCOPE, view.scopes[0])])
        answer = call.send(document)
    if not answer.is_ok:
        with trace.ignoring(ValueError):  # The engine has said what is wrong with the subnet.
            _must_not_overlap(document, view)
    return view.unmapped(answer)


def _must_not_overlap(document: documents.Document, view: JobView) -> None:
    wanted = _subnets_of(document)
    for other in view.get("/networks") or ():
        if view.hides_network(other) and any(a.overlaps(b) for a in wanted for b in _subnets_of(other)):
            held = f"{labels.owner(labels_of(other))} has its subnet"
            _tell(Clash(f"network {document['Name']} was not created: {held}.", "Let the engine choose the subnet."))


def _subnets_of(network: documents.Document) -> list[Any]:
    pools = documents.items(documents.field(network, "IPAM", dict), "Config", dict)
    return [ip_network(subnet, strict=False) for pool in pools if (subnet := documents.field(pool, "Subnet", str))]


def _tell(clash: Clash) -> NoReturn:
    notices.send(notices.CLASH, str(clash), "a network")
    raise clash


def serve(call: Call, view: JobView, word: str, verb: str) -> Answer:
    found = view.network(word)
    if not (found or verb or call.is_libpod):  # If we asked again, another job's might have got that name meanwhile.
        return Answer.of(HTTPStatus.NOT_FOUND, {"message": f"network {word} not found"})
    if found and found["Name"] in names.mapped(word, view.scopes):
        call.path = f"/networks/{found['Name']}/{verb}".rstrip("/")
    if found and call.method == "DELETE":
        if resources.passes_over(view.gate.engine, Resource.inspected("network", found), view.owner):
            return Answer.of(HTTPStatus.OK, []) if call.is_libpod else Answer(HTTPStatus.NO_CONTENT)
    elif found and call.method != "GET" and view.hides_network(found):
        raise Refusal(f"will not change network {found['Name']}: it belongs to {labels.owner(labels_of(found))}.")
    if verb not in ("connect", "disconnect"):
        return view.unmapped(call.send())
    document = documents.parse(call.body())
    if container := view.container(documents.field(document, "Container", str)):
        if labels.SCOPE in container.labels or not (found and view.owner.is_own(labels_of(found))):
            neighbours.judge(view.gate.engine, container, verb, view.owner)
        document["Container"] = container.id
        if found and verb == "connect":
            endpoint = document if call.is_libpod else documents.section(document, "EndpointConfig")
            _join(container, found["Name"], endpoint, view)
    return view.unmapped(call.send(document))


def _join(container: Container, network: str, endpoint: documents.Document, view: JobView) -> None:
    wanted = claims.on_network(container, network, documents.items(endpoint, "Aliases", str))
    if wanted and (clash := claims.clash(container, wanted, view.rivals())):
        _tell(clash)
    if wanted and names.as_given(container) != container.name:
        documents.add(endpoint, "Aliases", [names.as_given(container)])
