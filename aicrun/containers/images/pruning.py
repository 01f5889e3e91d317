"""rmi and image prune for one job: they free what is the job's, and pass over the rest."""

import re
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from aicrun.containers.engine import moment
from aicrun.containers.helpers import IMAGE as GUARD_IMAGE
from aicrun.containers.images import pins
from aicrun.containers.images.job_images import JobImages, NoSuchImage, Snapshot
from aicrun.containers.images.store import Image
from aicrun.errors import Clash, UsageError

BUILD_CACHE, PLATFORMS = "the build cache", "single platforms of an image"
_UNITS = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_SPAN = r"([0-9]*\.?[0-9]+)(h|ms|m|s|us|ns)"


class Freed(NamedTuple):
    """What a removal has done, to be reported as the engine would."""

    lines: list[tuple[str, str]]  # "Untagged" with a tag, or "Deleted" with an id
    size: int = 0


def remove(job: JobImages, word: str, *, force: bool) -> Freed:
    """Do what `rmi` means. A tag that it names is gone for this job, also where it stays for others."""
    image = job.pinned(word) or job.store.inspect(word)
    freeing = _Removal(job, takes_earlier_tags=True)
    if image is None or image.id not in freeing.now.images:
        raise NoSuchImage(f"No such image: {word}")
    if is_ours(image := freeing.now.images[image.id]):
        return Freed([])
    seen, tag = freeing.tags_on(image), job.store.tag_of(word)
    tags = [tag] if tag and tag in seen else [] if "@" in word and seen else seen
    if not force and len({pins.repository_of(tag) for tag in tags}) > 1 and freeing.may_delete(image, tags):
        raise Clash(f"unable to delete {word} (must be forced): the image is referenced in multiple repositories.")
    is_used = freeing.may_delete(image, tags) and image.id in job.store.used_ids()
    if is_used and not force:
        raise Clash(f"unable to remove {word} (must force): a container is using the image.")
    freed = freeing.free(image, tags, keeps_image=is_used)
    if tag in tags and tag not in freeing.now.pinned and job.store.inspect(word):
        freeing.hide(tag)
    return freed


def prune(job: JobImages, filters: Mapping[str, Sequence[str]], *, tagged_too: bool) -> Freed:
    """Do what `image prune` means, with --all if `tagged_too`."""
    if unknown := filters.keys() - {"dangling", "label", "label!", "until"}:
        raise UsageError(f"invalid filter {min(unknown)!r}.")
    freeing, used, found = _Removal(job, takes_earlier_tags=False), job.store.used_ids(), []
    for image in freeing.now.images.values():
        tags = freeing.tags_on(image)
        is_unwanted = tagged_too if tags else image.id not in freeing.now.parents
        if is_unwanted and not is_ours(image) and matches(image, filters) and image.id not in used:
            found.append(freeing.free(image, tags))
    return Freed([line for freed in found for line in freed.lines], sum(freed.size for freed in found))


def spares(job: JobImages, what: str) -> bool:
    """Return whether to pass over the removal of BUILD_CACHE or PLATFORMS, which other users' images may share."""
    if is_shared := job.owner.spares_unlabelled(job.store.engine):
        _tell(job, what)
    return is_shared


def is_ours(image: Image) -> bool:
    """Return whether this is one of aicrun's own empty images, which no job sees."""
    return image.is_placeholder or GUARD_IMAGE in image.names


def matches(image: Image, filters: Mapping[str, Sequence[str]]) -> bool:
    """Return whether an image passes a prune's filters, as Docker reads them."""

    def has(label: str) -> bool:
        name, has_value, value = label.partition("=")
        return name in image.labels and (not has_value or image.labels[name] == value)

    is_excepted = bool(filters.get("label!")) and all(map(has, filters["label!"]))
    is_old = all(image.created <= _time(until) for until in filters.get("until", ()))
    return is_old and all(map(has, filters.get("label", ()))) and not is_excepted


def _time(written: str) -> float:
    """Return the moment that an `until` filter means."""
    if re.fullmatch(f"({_SPAN})+", written):
        return time.time() - sum(float(number) * _UNITS[unit] for number, unit in re.findall(_SPAN, written))
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", written):
        return float(written)
    if (found := moment(written)) == float("inf"):
        raise UsageError(f"the filter until={written} is neither a time nor a duration.")
    return found


def _tell(job: JobImages, what: str) -> None:
    job.owner.note_once("spared", f"passed over {what}: on a shared engine, a job removes only what is its own.")


class _Removal:
    """The decisions of one command, from one look at the engine.

    A tag that an earlier job of the user's has made goes only if it is named, since another job may be running it.
    """

    def __init__(self, job: JobImages, *, takes_earlier_tags: bool) -> None:
        self.job, self.store, self._takes_earlier_tags = job, job.store, takes_earlier_tags
        self.now: Snapshot = job.snapshot()
        self._is_shared = job.owner.spares_unlabelled(job.store.engine)

    def tags_on(self, image: Image) -> list[str]:
        return [self.store.tag_of(name) or name for name in self.job.tags_on(image, self.now.pinned.get)]

    def may_delete(self, image: Image, tags: Sequence[str]) -> bool:
        """Return whether the image goes with these tags: the user has brought it, and nobody else holds it."""
        is_new = pins.by_id(self.job.scope, "new", image.id) in image.pins
        is_jobs = is_new or not self._is_shared or self.job.was_made_by_user(image.id)
        is_held = any(pin.scope != self.job.scope for pin in image.pins)
        has_names_left = set(self.tags_on(image)) - set(tags) or set(image.plain_names) - set(self._going(image, tags))
        return is_jobs and not (is_held or has_names_left)

    def free(self, image: Image, tags: Sequence[str], *, keeps_image: bool = False) -> Freed:
        """Remove these tags as far as the job may, and the image with them if it may go."""
        going, pinned = self._going(image, tags), [tag for tag in tags if tag in self.now.pinned]
        deletes = self.may_delete(image, tags) and not keeps_image
        if going and not deletes:  # The engine deletes an image along with its last name.
            self.job.prepare_to_pin()
            self.job.put(pins.by_id(self.job.scope, "found", image.id), image.id)
        for tag in tags:
            if tag in pinned or (self.job.was_made_by_user(image.id, tag) and tag not in map(self.store.tag_of, going)):
                self.hide(tag)
        self._delete(name for name in going if (present := self.store.inspect(name)) and present.id == image.id)
        untagged = [("Untagged", tag) for tag in tags if tag in pinned or tag in map(self.store.tag_of, going)]
        if deletes:
            self._delete([*image.digests, *(pin.name for pin in image.pins if pin.kind != "tag")])
            self._delete([image.id] if (left := self.store.inspect(image.id)) and not left.names else [])
            if not self.store.inspect(image.id):
                return Freed([*untagged, ("Deleted", image.id)], image.size)
        elif len(untagged) < len(tags) or not tags:
            _tell(self.job, f"the image {tags[0] if tags else image.id.removeprefix('sha256:')[:12]}")
        return Freed(untagged)

    def hide(self, tag: str) -> None:
        """Make the tag name nothing for this job, so that it pulls or builds the image anew as it means to."""
        self.job.prepare_to_pin()
        self.job.put(self.job.pin(tag), pins.owner_of(self.job.scope).name)

    def _going(self, image: Image, tags: Sequence[str]) -> list[str]:
        """Return those of the image's plain names that the job may remove."""

        def may_go(tag: str | None) -> bool:
            if (
                tag is None
                or tag not in tags
                or any(pin.tag == tag and pin.scope != self.job.scope for pin in image.pins)
            ):
                return False
            is_made = self.job.pin(tag) in image.pins and self.job.pin(tag, "found") not in image.pins
            is_earlier = self._takes_earlier_tags and self.job.was_made_by_user(image.id, tag)
            return is_made or is_earlier or not self._is_shared

        return [name for name in image.plain_names if may_go(self.store.tag_of(name))]

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            self.store.delete(name)
