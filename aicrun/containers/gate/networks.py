"""Requests about networks. Two jobs' containers on one network would answer to the same names."""

import contextlib
import socket
import time
from collections.abc import Iterator
from ipaddress import ip_network
from typing import Any, NoReturn

from aicrun import text, trace
from aicrun.containers import labels
from aicrun.containers.engine import Container
from aicrun.containers.gate import claims, documents, names, notices
from aicrun.containers.gate.view import Hidden, JobView, labels_of
from aicrun.containers.gate.wire import Answer, Call
from aicrun.errors import Clash, Refusal

_LONGEST_TURN = 60


def create(call: Call, view: JobView) -> Answer:
    document = documents.parse(call.body())
    name, marks = documents.field(document, "Name", str), documents.section(document, "Labels")
    if labels.FENCED not in marks:
        view.owner.before_create(view.gate.engine, gpus=False, networks=True)
        marks |= view.owner.labels_for(None, detaches=False)
    del marks[labels.FENCED]
    with _turn_for(name):
        try:
            document["Name"] = view.network_name(name)
        except Hidden:
            [document["Name"]] = names.mapped(name, [marks.get(labels.SCOPE, view.scopes[0])])
        answer = call.send(document)
    if b"overlaps" in answer.body:
        _must_not_overlap(document, view)
    return view.unmapped(answer)


def _must_not_overlap(document: documents.Document, view: JobView) -> None:
    wanted = _subnets_of(document)
    for other in view.get("/networks") or ():
        if view.owner.is_foreign(labels_of(other)) and any(a.overlaps(b) for a in wanted for b in _subnets_of(other)):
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
    if found and found["Name"] in names.mapped(word, view.scopes):
        call.path = f"/networks/{found['Name']}/{verb}".rstrip("/")
    if found and call.method != "GET" and view.owner.is_foreign(labels_of(found)):
        raise Refusal(f"will not change network {found['Name']}: it belongs to {labels.owner(labels_of(found))}.")
    if verb not in ("connect", "disconnect"):
        return view.unmapped(call.send())
    document = documents.parse(call.body())
    if container := view.container(documents.field(document, "Container", str)):
        if view.owner.is_foreign(container.labels):
            raise Refusal(
                f"will not {verb} container {container.name}: it belongs to {labels.owner(container.labels)}."
            )
        document["Container"] = container.id
        if found and verb == "connect":
            endpoint = document if call.is_libpod else documents.section(document, "EndpointConfig")
            _join(container, found["Name"], endpoint, view)
    return view.unmapped(call.send(document))


def _join(container: Container, network: str, endpoint: documents.Document, view: JobView) -> None:
    wanted = claims.on_network(container, network, documents.items(endpoint, "Aliases", str))
    if wanted and (clash := claims.clash(container, wanted, view.foreign_containers())):
        _tell(clash)
    if wanted and names.as_given(container) != container.name:
        documents.add(endpoint, "Aliases", [names.as_given(container)])


@contextlib.contextmanager
def _turn_for(name: str) -> Iterator[None]:
    """Older engines let two networks that are created at once have one name. This lock goes with its holder."""
    deadline = time.monotonic() + _LONGEST_TURN
    with socket.socket(socket.AF_UNIX) as lock:
        while time.monotonic() < deadline:
            with trace.ignoring(OSError):
                lock.bind(f"\0aicrun-network-{text.long_digest(name)}")
                break
            time.sleep(0.02)
        yield
