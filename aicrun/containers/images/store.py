"""An engine's images, and the few things that aicrun does with them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from aicrun.containers.engine import Api, Engine, moment
from aicrun.containers.images import pins
from aicrun.containers.images.pins import Pin
from aicrun.containers.labels import VIEW
from aicrun.containers.request import ImageVariables

Step = tuple[object, ...]  # one line of an image's history


class Image(NamedTuple):
    """An image as its engine has described it."""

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
        tags, digests = (
            tuple(name for name in said.get(key) or () if not name.startswith("<none>"))
            for key in ("RepoTags", "RepoDigests")
        )
        # containerd's store reports the id as a digest of every name, and lists the real ones among the tags.
        digests = (*(name for name in digests if not name.endswith(said["Id"])), *(tag for tag in tags if "@" in tag))
        names = tuple(tag for tag in tags if "@" not in tag)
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
    """The images of one engine.

    The gate gives its own `api`, since it also speaks to engines that aicrun otherwise asks through their client.
    """

    def __init__(self, engine: Engine, api: Api | None = None) -> None:
        self.engine, self._api = engine, api or engine.api

    def tag_of(self, word: str) -> str | None:
        """Return the one spelling of a tag on this engine, or None for an id, a digest or a pin."""
        return pins.tag_of(word, podman=self.engine.kind == "podman")

    def listing(self, *labels: str) -> list[Image]:
        """Return all images that have these labels, intermediate ones included."""
        if self._api:
            return [Image.described(said) for said in self._api.listing("/images/json", label=labels)]
        ids = list(dict.fromkeys(self.engine.ids(*labels, kind="image")))
        return [Image.described(said) for said in self.engine.describe("image", ids)]

    def inspect(self, name: str) -> Image | None:
        """Return the image of that name or id, or None if the engine has none."""
        said = self.inspection(name)
        return Image.described(said) if said else None

    def inspection(self, name: str) -> dict[str, Any] | None:
        """Return all that the engine says of an image, or None if it has no such image."""
        found = [self._api.get(f"/images/{name}/json")] if self._api else self.engine.describe("image", [name])
        return found[0] if found else None

    def is_pinned(self, scope: str, word: str) -> bool:
        """Return whether that job has built, tagged, loaded or pulled this tag, and has not removed it since."""
        image = self.inspect(Pin(scope, "tag", tag).name) if (tag := self.tag_of(word)) else None
        return image is not None and not image.is_placeholder

    def configuration(self, name: str) -> dict[str, Any] | None:
        """Return what an image gives its containers, such as `Env`, or None if the engine has no such image."""
        said = self.inspection(name)
        return said and (said.get("Config") or {})

    def variables(self, name: str) -> ImageVariables | None:
        """Return an image's own variables, or None if the engine has no such image."""
        if (config := self.configuration(name)) is None:
            return None
        values = dict(entry.split("=", 1) for entry in config.get("Env") or () if "=" in entry)
        return ImageVariables(values, is_snapshot=VIEW in (config.get("Labels") or {}))

    def is_unpacked(self, image_id: str) -> bool:
        """Return False if containerd's store holds the image's layers, but no files that a container could run on."""
        said = self._api and self._api.get(f"/images/{image_id}/json", manifests="1")
        platforms = [entry["ImageData"] for entry in (said or {}).get("Manifests") or () if entry.get("ImageData")]
        return not platforms or any(platform["Size"]["Unpacked"] for platform in platforms)

    def history(self, image_id: str) -> list[Step]:
        """Return the steps that made an image, the first one first."""
        if self._api:
            steps = self._api.get(f"/images/{image_id}/history") or []
            return [(step["Created"], step["CreatedBy"], step["Size"]) for step in reversed(steps)]
        said = self.engine.call("history", "--no-trunc", "--format={{.CreatedAt}} {{.CreatedBy}}", image_id).out
        return [(line,) for line in reversed(said.splitlines())]

    def used_ids(self) -> set[str]:
        """Return the ids of the images that containers are made from, running or not."""
        if self._api:
            return {container["ImageID"] for container in self._api.listing("/containers/json")}
        return {(container.inspection or {})["Image"] for container in self.engine.containers()}

    def tag(self, image_id: str, name: str) -> None:
        """Give an image a name, which any other image loses."""
        repository, _, tag = name.rpartition(":")
        if not self._api:
            self.engine.answer("tag", image_id, name)
        elif not (answer := self._api.ask("POST", f"/images/{image_id}/tag", repo=repository, tag=tag)).is_ok:
            raise answer.failure(f"tag an image as {name}")

    def delete(self, name: str) -> bool:
        """Remove a name, and with the last one the image. Return whether the engine has agreed."""
        if self._api:  # It has real work to do, so its slowness says nothing against the engine.
            return self._api._replace(party="", timeout=600).ask("DELETE", f"/images/{name}").is_ok
        return self.engine.call("rmi", name, timeout=600, lengthy=True).code == 0
