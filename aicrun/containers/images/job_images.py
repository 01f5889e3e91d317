"""What tags mean to one job: each that it has built, tagged, loaded or pulled names that image until the job ends."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property

from aicrun import trace
from aicrun.containers import image_lock, labels
from aicrun.containers.images import claims, pin_keeping, pins
from aicrun.containers.images.archive import Saved
from aicrun.containers.images.pins import Kind, Pin
from aicrun.containers.images.store import Image, Store
from aicrun.containers.owner import Owner
from aicrun.errors import AicrunError, Refusal
from aicrun.waiting import Wait


class NoSuchImage(AicrunError):
    """The job's image of that tag is gone, whatever the plain tag names. Clients know this by the engine's words."""


class Snapshot:
    """An engine's images at one moment."""

    def __init__(self, store: Store, scope: str) -> None:
        self.images = {image.id: image for image in store.listing()}
        self.plain = {store.tag_of(name): image for image in self.images.values() for name in image.plain_names}
        self.pins = {pin: image for image in self.images.values() for pin in image.pins}
        self.pinned = {pin.tag: image for pin, image in self.pins.items() if pin[:2] == (scope, "tag")}
        self.parents = {image.parent for image in self.images.values()}


class JobImages:
    def __init__(self, store: Store, owner: Owner) -> None:
        self.store, self.owner, self.scope = store, owner, owner.context.labels[labels.SCOPE]
        self._seen: set[str] = set()  # the tags that have had a pin. Only somebody else takes one away

    def pin(self, tag: str, kind: Kind = "tag") -> Pin:
        return Pin(self.scope, kind, tag)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.store, self.scope)

    def pinned(self, word: str) -> Image | None:
        """Return the image that the job has pinned under this tag, or None if it has not. Raises NoSuchImage."""
        if not (tag := self.store.tag_of(word)):
            return None
        image = self.store.inspect(self.pin(tag).name)
        if image is None and tag in self._seen:
            raise NoSuchImage(f"No such image: {word}", "(aicrun: somebody has removed this job's image of that name)")
        if image and image.is_placeholder:
            raise NoSuchImage(f"No such image: {tag}")
        if image:
            self._seen.add(tag)
        return image

    def resolve(self, word: str) -> str:
        """Return a name or id that the engine takes as the job means this one."""
        return image.id if (image := self.pinned(word)) else word

    def tags_on(self, image: Image, pinned: Callable[[str], object]) -> list[str]:
        """Return the tags that the job sees on an image. `pinned` says whether it has a pin for a tag."""
        ours = [pin.tag for pin in image.pins if pin[:2] == (self.scope, "tag")]
        plain = {self.store.tag_of(name) or name: name for name in image.plain_names}
        shown = [name for tag, name in plain.items() if tag in ours or not pinned(tag)]
        return sorted([*shown, *(tag for tag in ours if tag not in plain)])

    def put(self, pin: Pin, image_id: str) -> None:
        self.store.tag(image_id, pin.name)
        if pin.kind == "tag":
            self._seen.add(pin.tag)

    def note_made(self, image_id: str, tag: str = "") -> None:
        """Remember that the user has made this image, or this tag of it. Unlike a pin, that outlasts the job."""
        self.owner.memos.add_lasting(f"{self._memo_kind}/{image_id}", tag)

    def was_made_by_user(self, image_id: str, tag: str = "") -> bool:
        return self.owner.memos.has_lasting(f"{self._memo_kind}/{image_id}", tag)

    def forget_removed(self, now: Snapshot) -> None:
        self.owner.memos.keep_lasting(self._memo_kind, now.images)

    @property
    def _memo_kind(self) -> str:
        return f"images-{self.store.engine.name}"

    @contextlib.contextmanager
    def turn(
        self,
        *,
        writes: Iterable[str] = (),
        reads: Callable[[str], bool] = lambda tag: False,
        lasting: bool = False,
        alone: bool = False,
    ) -> Iterator["Turn"]:
        """Surround an engine call that moves the tags in `writes`, or looks up by itself those that `reads` accepts.

        A `lasting` call may look them up at any time. For one that is `alone`, no other job moves a tag that it moves.
        """
        turn = Turn(self, {self.store.tag_of(name) or name for name in writes}, reads)
        try:
            claims.take(turn.held, self.scope, turn.wanted(self.scope if alone else "new"), lasting=lasting or alone)
            turn.borrow()
            yield turn
        finally:
            turn.end()

    @cached_property
    def has_containerd_store(self) -> bool:
        """Whether this is containerd's image store, where a build that takes an image's last name deletes it."""
        status = self.store.engine.info().get("DriverStatus") if self.store.engine.kind == "docker" else None
        return ["driver-type", "io.containerd.snapshotter.v1"] in (status or ())

    @contextlib.contextmanager
    def exporting(self, names: Collection[str]) -> Iterator[None]:
        """Surround BuildKit's export and the pinning of its image, so that no other job's deletes it in between."""
        with contextlib.ExitStack() as held:
            for tag in sorted({self.store.tag_of(name) or name for name in names}):
                if self.has_containerd_store:
                    held.enter_context(image_lock.take(f"export {tag}", Wait(f"another job's build of {tag}")))
            yield

    def follow_unseen_changes(self) -> None:
        """Where there is no gate, compose and the SDKs pass us by. So take a newer image that no job holds for ours."""
        for tag, ours in self.snapshot().pinned.items():
            with claims.while_unclaimed(tag) as is_free:
                image = self.store.inspect(tag) if is_free and not ours.is_placeholder else None
                if image and image.created >= ours.created and not image.pins:
                    self.put(self.pin(tag), image.id)

    def name_to_run(self, word: str) -> str:
        """Return the name for a command line that creates a container where there is no gate."""
        with trace.ignoring(NoSuchImage):
            if self.pinned(word):
                self.follow_unseen_changes()
                return self.pin(self.store.tag_of(word) or "").name
        return word

    def prepare_to_pin(self) -> None:
        """See to it that the job's pins are removed at its end. This must come before the first of them."""
        if not self.store.inspect(pins.owner_of(self.scope).name):
            pin_keeping.begin(self.store.engine, self.owner)


class Turn:
    """One engine call's use of plain tags. Those that it reads name the job's images for as long as it lasts."""

    def __init__(self, job: JobImages, writes: Collection[str], reads: Callable[[str], bool]) -> None:
        self.job, self.store, self.writes = job, job.store, writes
        self.before = job.snapshot()
        job.forget_removed(self.before)
        self.reads = {tag: i for tag, i in self.before.pinned.items() if reads(tag) and not i.is_placeholder}
        self.held = contextlib.ExitStack()  # its claims
        self._displaced: dict[str, str] = {}  # the id that each borrowed tag has named

    def wanted(self, new: str) -> dict[str, str]:
        """Return what the call needs of each tag. Calls that need the same do not wait for each other."""
        read = {tag: image.id for tag, image in self.reads.items()}
        return read | {tag: read.get(tag, "") + new for tag in self.writes}

    def borrow(self) -> None:
        for tag, ours in self.reads.items():
            theirs = self.store.inspect(tag)
            if theirs is None or theirs.id != ours.id:
                self.store.tag(ours.id, tag)
                self._displaced |= {tag: theirs.id} if theirs else {}

    def end(self) -> None:
        """Give the borrowed tags back. Do so before the client sees the call's end, since the gate may end with it."""
        self.held.close()
        while self._displaced:
            tag, theirs = self._displaced.popitem()
            with trace.ignoring(AicrunError), claims.while_unclaimed(tag) as is_free:
                if is_free and self._is_in_place(tag):
                    self.store.tag(theirs, tag)

    def must_be_in_place(self) -> None:
        """Refuse if a tag that the call has just looked up has moved."""
        for tag in self.reads:
            if not self._is_in_place(tag):
                raise _moved(tag)

    def built(self, image_id: str, tags: Iterable[str], beside: Iterable[str] = ()) -> None:
        """Pin the result of a build, unless it stands on another job's image where it should on ours.

        It may stand on a new image of the tags that the same command builds `beside` it, as a bake does.
        """
        now = self.job.snapshot() if self.reads else self.before
        for tag in self.reads.keys() - map(self.store.tag_of, beside):
            ours = self.reads[tag]
            rivals = [now.plain.get(tag)] + [
                image for pin, image in now.pins.items() if pin.tag == tag and image.id not in self.before.images
            ]
            for rival in {image.id for image in rivals if image and not image.is_placeholder} - {ours.id, image_id}:
                if self._shared_steps(rival, image_id) > self._shared_steps(ours.id, image_id):
                    raise _moved(tag)
        self.made(image_id, tags)

    def loaded(self, names: Iterable[str], archive: Iterable[Saved]) -> None:
        """Pin what the engine has reported under these names, as far as possible by the archive's own ids."""
        ids = {self.store.tag_of(name): saved.ids for saved in archive for name in saved.names}
        for name in names:
            known = ids.get(self.store.tag_of(name), ())
            self.made(self._first_of([*known] if len(known) > 1 else [*known, name]), [name])

    def pulled(self, name: str, digest: str) -> str:
        """Pin the image that has the digest which the engine has reported, and return its id."""
        image = self.store.inspect(name)
        is_right = image and any(known.endswith(digest) for known in image.digests)
        by_digest = [] if is_right or not digest else [digest, f"{pins.repository_of(name)}@{digest}"]
        self.made(image_id := self._first_of([*by_digest, name]), [name], is_pulled=True)
        return image_id

    def made(self, image_id: str, names: Iterable[str] = (), *, is_pulled: bool = False) -> None:
        """Pin an image that the call has made or named. Others may come to rely on one that it has pulled."""
        job, image_id = self.job, self._first_of([image_id])
        tags = list(filter(None, map(self.store.tag_of, names)))
        if image_id not in self.before.images:
            job.put(pins.as_new(job.scope, image_id), image_id)
            if not is_pulled:
                job.note_made(image_id)
        elif not tags:  # a build has found it in the cache, and it must not go with the job that made it first
            job.put(pins.as_new(job.scope, image_id)._replace(kind="found"), image_id)
        for tag in tags:
            self._displaced.pop(tag, None)
            if _is(self.before.plain.get(tag), image_id) and not self._has_been_made(tag, image_id):
                job.put(job.pin(tag, "found"), image_id)
            elif not (is_pulled or _is(self.before.plain.get(tag), image_id)):
                job.note_made(image_id, tag)
            job.put(job.pin(tag), image_id)

    def _has_been_made(self, tag: str, image_id: str) -> bool:
        return _is(self.before.pinned.get(tag), image_id)

    def _first_of(self, names: list[str]) -> str:
        if image := next(filter(None, map(self.store.inspect, names)), None):
            return image.id
        raise Refusal(f"the image {names[-1]} was removed just as this job got it.", "Run the command again.")

    def _is_in_place(self, tag: str) -> bool:
        return _is(self.store.inspect(tag), self.reads[tag].id)

    def _shared_steps(self, base: str, image_id: str) -> int:
        """Return the length of the base's history if the image is built on it, and else 0."""
        steps = self.store.history(base)
        return len(steps) if self.store.history(image_id)[: len(steps)] == steps else 0


def _is(image: Image | None, image_id: str) -> bool:
    return image is not None and image.id == image_id


def _moved(tag: str) -> Refusal:
    return Refusal(
        f"somebody has moved the tag {tag} just as the engine looked it up, so this is not the job's own image.",
        "Run the command again, or put the job's id in the tag.",
    )
