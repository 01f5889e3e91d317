"""An engine's images, and the few things that aicrun does with them. The gate does the same through the API."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from aicrun.containers.engine import Engine, moment
from aicrun.containers.images import pins
from aicrun.containers.images.pins import Pin
from aicrun.errors import Unreachable

Step = tuple[object, ...]  # one line of an image's history


class Image(NamedTuple):
    id: str
    names: tuple[str, ...]  # its tags, and the pins of every job
    digests: tuple[str, ...]
    labels: Mapping[str, str]
    created: float
    size: int
    parent: str

    @staticmethod
    def described(said: Mapping[str, Any]) -> "Image":
        """Read an inspection, or an entry of the API's list."""
        names, digests = (
            tuple(name for name in said.get(key) or () if not name.startswith("<none>"))
            for key in ("RepoTags", "RepoDigests")
        )
        labels = said.get("Labels") or (said.get("Config") or {}).get("Labels") or {}
        created = said.get("Created") or 0
        parent = said.get("ParentId") or said.get("Parent") or ""
        seconds = moment(created) if isinstance(created, str) else created
        return Image(said["Id"], names, digests, labels, seconds, said.get("Size") or 0, parent)

    @property
    def pins(self) -> list[Pin]:
        return list(filter(None, map(Pin.parse, self.names)))

    @property
    def plain_names(self) -> list[str]:
        return [name for name in self.names if not name.startswith(pins.PREFIX)]

    @property
    def is_placeholder(self) -> bool:
        """Whether this is the empty image of some job."""
        return pins.LABEL in self.labels


class Store:
    """Reaches the engine through its command line."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def tag_of(self, word: str) -> str | None:
        return pins.tag_of(word, podman=self.engine.kind == "podman")

    def listing(self, *labels: str) -> list[Image]:
        """Return all images that have these labels, intermediate ones included."""
        filters = (f"--filter=label={label}" for label in labels)
        ids = dict.fromkeys(self.engine.answer("images", "--all", "--quiet", "--no-trunc", *filters).split())
        reply = self.engine.call("image", "inspect", *ids).out if ids else ""  # some may have gone meanwhile
        return [Image.described(said) for said in json.loads(reply or "[]")]

    def inspect(self, name: str) -> Image | None:
        said = self.inspection(name)
        return Image.described(said) if said else None

    def inspection(self, name: str) -> dict[str, Any] | None:
        """Return all that the engine says of an image, or None if it has no such image."""
        reply = self.engine.call("image", "inspect", "--", name)
        if reply.code == 0:
            return dict(json.loads(reply.out)[0])
        if any(words in reply.err.lower() for words in ("no such", "not known", "reference")):
            return None
        raise Unreachable(f"{self.engine.kind} cannot say which images it has.", reply.complaint)

    def history(self, image_id: str) -> list[Step]:
        """Return the steps that made an image, the first one first."""
        said = self.engine.call("history", "--no-trunc", "--format={{.CreatedAt}} {{.CreatedBy}}", image_id).out
        return [(line,) for line in reversed(said.splitlines())]

    def used_ids(self) -> set[str]:
        """Return the ids of the images that containers are made from, running or not."""
        return {(container.inspection or {})["Image"] for container in self.engine.containers()}

    def tag(self, image_id: str, name: str) -> None:
        self.engine.answer("tag", image_id, name)

    def delete(self, name: str) -> bool:
        """Remove a name, and with the last one the image. Return whether the engine has agreed."""
        return self.engine.call("rmi", name, timeout=600, lengthy=True).code == 0
