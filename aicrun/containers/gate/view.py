"""The engine as one job sees it: with its own names, and without what belongs to another copy of it."""

import contextlib
import re
import threading
from collections.abc import Iterator, Mapping
from http import HTTPStatus

from aicrun import trace
from aicrun.containers import labels, neighbours
from aicrun.containers.context import Gate
from aicrun.containers.engine import Answer, Api, Container, Denied
from aicrun.containers.fence import Fence
from aicrun.containers.gate import names
from aicrun.containers.gate.specs import Document
from aicrun.containers.gate.wire import Call
from aicrun.containers.neighbours import Resource
from aicrun.containers.owner import Owner
from aicrun.containers.request import BUILT_IN_NETWORKS
from aicrun.errors import AicrunError

# Docker's words for what does not exist, and podman's. Podman's client goes by them.
_NOT_FOUND = {
    "container": ("No such container: {}", 'no container with name or ID "{}" found: no such container'),
    "network": ("network {} not found", "unable to find network with name or ID {}: network not found"),
    "volume": ("get {}: no such volume", 'no volume with name "{}" found: no such volume'),
}


class Hidden(AicrunError):
    """To this job there is no such thing, since it is another's. Clients know that by the engine's words."""


class JobView:
    """One gate's engine, with the names that its job uses."""

    def __init__(self, gate: Gate, owner: Owner) -> None:
        self.gate, self.owner, self.scopes = gate, owner, owner.context.scopes
        self.unnamed: set[str] = set()  # the ids of containers whose names the engine has made up
        self.api = Api(gate.upstream)
        self.get = self.api.get
        self._creates, self._created = 0, threading.Condition()

    @contextlib.contextmanager
    def creating(self) -> Iterator[None]:
        """Count the block as a create that is in flight."""
        with self._created:
            self._creates += 1
        try:
            yield
        finally:
            with self._created:
                self._creates -= 1
                self._created.notify_all()

    def await_creates(self, timeout: float) -> None:
        with self._created:
            self._created.wait_for(lambda: not self._creates, timeout)

    def remove(self, container: Container) -> None:
        self.api.ask("DELETE", f"/containers/{container.id}", force="1", v="1")

    def inspect(self, word: str) -> Container | None:
        """Return the container that the engine knows by this name or id, whoever's it is."""
        said = self.get(f"/containers/{word.lstrip('/')}/json") if word.strip("/") else None
        return Container.inspected(said) if said else None

    def rivals(self) -> list[Container]:
        """Return the containers of other jobs, and those that this job believes to have stopped or removed."""
        owner, found = self.owner, []
        for other in map(as_listed, self.api.listing("/containers/json")):
            if labels.GUARD in other.labels or owner.is_own(other.labels):
                continue
            if owner.is_foreign(other.labels) or neighbours.is_thought_gone(other, owner):
                with trace.ignoring(Denied):  # A site may keep a colleague's container from us.
                    found.append(self.inspect(other.id))
        return list(filter(None, found))

    def hides(self, container: Container) -> bool:
        """Return whether this container is not there for the job."""
        return self.owner.is_twins(container.labels) or neighbours.is_hidden(container, self.owner)

    def hides_network(self, said: Document) -> bool:
        """Return whether this network is not there for the job. Another job's goes when that job does."""
        network = Resource.inspected("network", said)
        goes_with_other_job = self.owner.is_foreign(network.labels) and labels.EXEC in network.labels
        return goes_with_other_job or self.owner.facts.has(network.removal)

    def container(self, word: str) -> Container | None:
        """Return the container that this job means by a name or id. Raise Hidden if the name is another's."""
        found = self.inspect(word)
        if found and found.labels.get(labels.SCOPE) in self.scopes:
            return found
        if ours := self.mapped_container(word):
            return ours
        if found and self.hides(found) and word.lstrip("/") == found.name:
            raise Hidden(f"No such container: {word}", _whose(found.labels))
        return found

    def mapped_container(self, name: str) -> Container | None:
        """Return the job's container that has this name with a suffix."""
        return next(filter(None, map(self.inspect, names.mapped(name, self.scopes))), None)

    def container_name(self, word: str) -> str:
        """Return the engine's name for what the job calls a container."""
        found = self.container(word)
        return found.name if found and not found.is_meant_by(word) else word

    def network(self, word: str) -> Document | None:
        """Return the network that this job means by a name or id. Raise Hidden if the name is another's."""
        for name in names.mapped(word, self.scopes):
            if ours := self.get(f"/networks/{name}"):
                return dict(ours)
        found: Document | None = self.get(f"/networks/{word}")
        if found and self.hides_network(found) and found["Name"] == word:
            raise Hidden(f"network {word} not found", _whose(labels_of(found)))
        return found

    def network_name(self, word: str) -> str:
        """Return the engine's name for what the job calls a network."""
        found = None if word in BUILT_IN_NETWORKS or ":" in word else self.network(word)
        return str(found["Name"]) if found and found["Name"] in names.mapped(word, self.scopes) else word

    def labels_for(self, given: Mapping[str, str], decided: Fence | None = None) -> dict[str, str]:
        """Return our labels for a new container or network that no adapter has labelled."""
        owner, project = self.owner, given.get(names.COMPOSE_PROJECT)
        detaches = bool(project and owner.facts.has(names.detaching(project, owner.context.labels)))
        marks = owner.labels_for(decided, detaches=detaches)
        del marks[labels.FENCED]
        return marks

    def unmapped(self, answer: Answer) -> Answer:
        """Return the answer without the job's suffixes."""
        return answer._replace(body=names.unmapped(answer.body, self.scopes))


def not_found(call: Call, kind: str, word: str) -> Answer:
    """Return the engine's answer for a container, network or volume that the gate has looked for in vain.

    The request must not be passed on, since another job may have taken the name meanwhile.
    """
    if kind != "volume" and re.fullmatch("[0-9a-f]{1,63}", word):  # It may be the start of several ids.
        said = Api(call.upstream).ask("GET", f"/containers/{word}/json" if kind == "container" else f"/networks/{word}")
        if said.status not in (HTTPStatus.OK, HTTPStatus.NOT_FOUND):
            return said
    message = _NOT_FOUND[kind][call.is_libpod].format(word)
    return failure(HTTPStatus.NOT_FOUND, message, cause=message.rpartition(": ")[2])


def failure(status: HTTPStatus, message: str, *, cause: str = "") -> Answer:
    """Return an error of the API, which every client shows. Only podman's clients read more than the message."""
    return Answer.of(status, {"message": message, "cause": cause or message, "response": status})


def skipped(call: Call) -> Answer:
    """Return the engine's answer to a stop or removal that has passed, for one that the gate leaves undone."""
    has_report = call.is_libpod and call.method == "DELETE" and not call.path.startswith("/volumes/")
    return Answer.of(HTTPStatus.OK, []) if has_report else Answer(HTTPStatus.NO_CONTENT)


def labels_of(entry: Document) -> dict[str, str]:
    """Return the labels of an entry of a list, in either API."""
    return entry.get("Labels") or entry.get("labels") or {}


def as_listed(entry: Document) -> Container:
    """Return a container with no more than a list tells of it."""
    return Container(entry["Id"], "", labels_of(entry))


def _whose(marks: Mapping[str, str]) -> str:
    return f"(aicrun: the one of that name belongs to {labels.owner(marks)})"
