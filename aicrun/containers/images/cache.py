"""The images that --in-image has brought, with a note on each. No other image is ever removed for its age."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from aicrun import text, trace
from aicrun.containers.engine import Engine
from aicrun.containers.images.store import Image, Store
from aicrun.errors import AicrunError
from aicrun.records import files, nfs
from aicrun.records.identity import this_host

FOLDER = "images"
SIF, _SIF_NOTE = ".sif", ".aicrun"
Remover = Callable[[], str | None]  # It returns the trouble, if any.


class CachedImage(NamedTuple):
    """One copy of an image in an engine's store."""

    id: str
    names: tuple[str, ...] = ()
    copy: str = ""  # what tells this copy from one that somebody has fetched again since
    tagged: str = ""  # in containerd's store: when the latest of its present names was given

    def is_same_copy(self, earlier: "CachedImage") -> bool:
        """Return whether nobody has fetched it since. In containerd's store, its time goes back when our pin goes."""
        return _is_noted_as(self.copy, earlier.copy) or "" < self.tagged <= earlier.tagged


class _Note(NamedTuple):
    """What is on file about one image in one store. The file's time is that of the last use."""

    image: CachedImage
    store: str
    host: str
    is_brought: bool  # If not, the image was there before its archive was loaded.


class ImageCache:
    """The notes in the state directory, and apptainer's images beside them.

    A note's name has its image, its archive if any, and a checksum of its store. That only narrows a search: what a
    note holds decides.
    """

    def __init__(self, state: Path) -> None:
        self.folder = state / FOLDER

    def add(self, engine: Engine, image: CachedImage, archive: str, *, is_brought: bool) -> None:
        """Write the note on an image that has just been pulled or loaded."""
        store = _store_of(engine)
        self.folder.mkdir(exist_ok=True)
        note = _Note(image, store, this_host(), is_brought)
        files.write(self.folder / f"{short_id(image.id)}-{archive}-{text.checksum(store)}.json", note)

    def ours(self, engine: Engine) -> set[str]:
        """Return the short ids of the images that we have brought, and that nobody has made their own since."""
        store = _store_of(engine)
        notes = (note for _, note in _read(self._paths(f"-{text.checksum(store)}")) if _is_noted_as(store, note.store))
        return {short_id(note.image.id) for note in notes if _as_we_left_it(engine, note)}

    def from_archive(self, archive: str) -> list[str]:
        """Return the ids that this archive's image has had on any node."""
        return list({note.image.id for _, note in _read(self._paths(f"-{archive}-"))})

    def add_file(self, path: Path) -> None:
        """Mark a SIF file as ours before it is made. Other tools may keep their images in a folder of the same name."""
        self.folder.mkdir(exist_ok=True)
        _note_on(path).touch()

    def remove_file(self, path: Path) -> None:
        """Remove a SIF file and its note."""
        path.unlink(missing_ok=True)
        _note_on(path).unlink(missing_ok=True)

    def use(self, image_id: str) -> None:
        """Note that the image is used now."""
        for path in self._paths(short_id(image_id)):
            with trace.ignoring(OSError):  # Another node may have just removed its own note.
                os.utime(path)

    def unused(self, seconds: float, *, any_host: bool) -> Iterator[tuple[str, Remover]]:
        """Yield what no run has used for that long, each with a function that removes it.

        Another host's images are for this one to remove only if the two share an engine. Finding that out is slow, so
        it takes `any_host`.
        """
        names = files.names(self.folder)
        cutoff = nfs.server_time(self.folder) - seconds if names else 0
        old = [self.folder / name for name in names if (self.folder / name).lstat().st_mtime < cutoff]
        for path in old:
            if path.suffix == SIF and _note_on(path).name in names:
                yield f"the image {path.name}", partial(self.remove_file, path)
        notes = _read(path for path in old if path.suffix == ".json")
        due = [(path, note) for path, note in notes if any_host or note.host == this_host()]
        for engine in Engine.installed() if due else ():
            with trace.ignoring(AicrunError):  # An engine that does not answer keeps its images for now.
                store = _store_of(engine)
                for path, note in due:
                    if _is_noted_as(store, note.store) and not _is_in_use(engine, note.image):
                        what = f"the image {', '.join(note.image.names) or short_id(note.image.id)}"
                        what = what if _as_we_left_it(engine, note) else f"the note on {what}"
                        yield what, partial(_remove, engine, path, note, cutoff)

    def _paths(self, part: str) -> list[Path]:
        return [self.folder / name for name in files.names(self.folder) if part in name and name.endswith(".json")]


def look_up(engine: Engine, name: str) -> CachedImage | None:
    """Return the engine's present copy of an image, or None if it has none."""
    if not (said := Store(engine).inspection(name)):
        return None
    copy = json.dumps([said.get("GraphDriver"), said.get("Metadata")], sort_keys=True)
    image = Image.described(said)
    tagged = said["Metadata"]["LastTagTime"] if said.get("Descriptor") else ""
    return CachedImage(image.id, tuple(image.plain_names) or image.digests, copy, tagged)


def short_id(image_id: str) -> str:
    return image_id.removeprefix("sha256:")[:24]


def _is_noted_as(present: str, noted: str) -> bool:
    """Return whether a note's field stands for this text. Older notes hold 16 digits that start with its checksum."""
    return noted == present or (len(noted) == 16 and noted.startswith(text.checksum(present)))


def _read(paths: Iterable[Path]) -> Iterator[tuple[Path, _Note]]:
    for path in paths:
        with trace.ignoring(AicrunError):  # A damaged note proves nothing, so its image stays.
            if note := files.read(path, _Note):
                yield path, note


def _note_on(file: Path) -> Path:
    return file.with_name(file.name + _SIF_NOTE)


def _as_we_left_it(engine: Engine, note: _Note) -> CachedImage | None:
    """Return the very copy that we have brought, unless somebody has given it a name of their own."""
    present = look_up(engine, note.image.id) if note.is_brought else None
    is_same = present and present.is_same_copy(note.image) and set(present.names) <= set(note.image.names)
    return present if is_same else None


def _remove(engine: Engine, path: Path, note: _Note, cutoff: float) -> str | None:
    """Remove a note, and its image if that is still ours. Return the trouble, if any."""
    present, status = _as_we_left_it(engine, note), nfs.status(path)
    if status is None or status.st_mtime >= cutoff:
        return "another run has got to it first"
    if present:
        reply = engine.call("rmi", "--no-prune", *(present.names or [present.id]), timeout=600, lengthy=True)
        if reply.code:
            return reply.complaint
    path.unlink(missing_ok=True)
    return None


def _is_in_use(engine: Engine, image: CachedImage) -> bool:
    """Return whether a job has pinned the image, or a container is made from it."""
    if (present := Store(engine).inspect(image.id)) and present.pins:
        return True
    return bool(present and engine.answer("ps", "--all", "--quiet", f"--filter=ancestor={image.id}").strip())


def _store_of(engine: Engine) -> str:
    """Return a text that identifies the engine's store of images."""
    question = "{{.ID}} {{.Name}} {{.DockerRootDir}}" if engine.kind == "docker" else "{{.Store.GraphRoot}}"
    return engine.answer("info", f"--format={question}") + (this_host() if engine.kind == "podman" else "")
