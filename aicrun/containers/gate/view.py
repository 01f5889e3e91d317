"""The engine as one job sees it: with its own names, and without what belongs to another copy of it."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlencode

from aicrun.containers import labels
from aicrun.containers.context import Gate
from aicrun.containers.engine import Container
from aicrun.containers.gate import names, wire
from aicrun.containers.gate.docker_spec import BUILT_IN_NETWORKS
from aicrun.containers.gate.documents import Document
from aicrun.containers.gate.wire import Answer
from aicrun.containers.owner import Owner
from aicrun.errors import AicrunError, Unreachable


class Hidden(AicrunError):
    """To this job there is no such thing. Clients know that by the words that the engine uses."""


class JobView:
    def __init__(self, gate: Gate, owner: Owner) -> None:
        self.gate, self.owner, self.scopes = gate, owner, owner.context.scopes
        self.unnamed: set[str] = set()  # the ids of containers whose names the engine has made up

    def get(self, path: str, **query: str) -> Any:
        """None if there is no such thing."""
        answer = wire.exchange(self.gate.upstream, "GET", f"{quote(path)}?{urlencode(query)}")
        if answer.status >= HTTPStatus.INTERNAL_SERVER_ERROR and b"ultiple IDs" not in answer.body:
            raise Unreachable(f"the engine cannot tell of {path}: {answer.body.decode(errors='replace').strip()}")
        return answer.json() if answer.status == HTTPStatus.OK else None

    def remove(self, container: Container) -> None:
        wire.exchange(self.gate.upstream, "DELETE", f"/containers/{container.id}?force=1&v=1")

    def inspect(self, word: str) -> Container | None:
        """As the engine has it."""
        said = self.get(f"/containers/{word.lstrip('/')}/json") if word.strip("/") else None
        return Container.inspected(said) if said else None

    def foreign_containers(self) -> list[Container]:
        listed = self.get("/containers/json", all="1", filters=json.dumps({"label": [labels.EXEC]})) or []
        ids = (entry["Id"] for entry in listed if self.owner.is_foreign(labels_of(entry)))
        return list(filter(None, map(self.inspect, ids)))

    def container(self, word: str) -> Container | None:
        """The one that this job means by a name or id."""
        found = self.inspect(word)
        if found and found.labels.get(labels.SCOPE) in self.scopes:
            return found
        if ours := self.mapped_container(word):
            return ours
        if found and self.owner.is_twins(found.labels) and word.lstrip("/") == found.name:
            raise Hidden(f"No such container: {word}", _whose(found.labels))
        return found

    def mapped_container(self, name: str) -> Container | None:
        return next(filter(None, map(self.inspect, names.mapped(name, self.scopes))), None)

    def container_name(self, word: str) -> str:
        found = self.container(word)
        return found.name if found and not found.is_meant_by(word) else word

    def network(self, word: str) -> Document | None:
        """Another job's goes when that job does, so by name it is never ours to use."""
        for name in names.mapped(word, self.scopes):
            if ours := self.get(f"/networks/{name}"):
                return dict(ours)
        found: Document | None = self.get(f"/networks/{word}")
        if found and self.owner.is_foreign(labels_of(found)) and found["Name"] == word:
            raise Hidden(f"network {word} not found", _whose(labels_of(found)))
        return found

    def network_name(self, word: str) -> str:
        found = None if word in BUILT_IN_NETWORKS or ":" in word else self.network(word)
        return str(found["Name"]) if found and found["Name"] in names.mapped(word, self.scopes) else word

    def unmapped(self, answer: Answer) -> Answer:
        return answer._replace(body=names.unmapped(answer.body, self.scopes))


def labels_of(entry: Document) -> dict[str, str]:
    """Of an item of a list, in either API."""
    return entry.get("Labels") or entry.get("labels") or {}


def _whose(marks: Mapping[str, str]) -> str:
    return f"(aicrun: the one of that name belongs to {labels.owner(marks)})"
