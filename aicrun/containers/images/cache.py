"""The images that aicrun has brought, one file each. No other image is ever removed."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from aicrun import text, trace
from aicrun.containers.engine import Engine
from aicrun.containers.images.store import Image as Described
from aicrun.containers.images.store import Store
from aicrun.errors import AicrunError
from aicrun.records import files, nfs
from aicrun.records.identity import this_host

FOLDER = "images"
SIF, _NOTE = ".sif", ".aicrun"
Remover = Callable[[], str | None]  # returns the trouble, if any


class CachedImage(NamedTuple):
    id: str
    names: tuple[str, ...] = ()
    copy: str = ""  # tells this copy from one that somebody has fetched again since
    tagged: str = ""  # in containerd's store: when the latest of its present names was given

    def is_same_copy(self, earlier: "CachedImage") -> bool:
        """Return whether nobody has fetched it since. In containerd's store, its time goes back when our pin goes."""
        return self.copy == earlier.copy or "" < self.tagged <= earlier.tagged


class _Entry(NamedTuple):
    """Its file's time is that of the last use."""

    image: CachedImage
    store: str  # the engine's
    host: str
    is_brought: bool  # else the image was there before its archive was loaded


def look_up(engine: Engine, name: str) -> CachedImage | None:
    if not (said := Store(engine).inspection(name)):
        return None
    copy = text.long_checksum(json.dumps([said.get("GraphDriver"), said.get("Metadata")], sort_keys=True))
    image = Described.described(said)
    tagged = said["Metadata"]["LastTagTime"] if said.get("Descriptor") else ""
    return CachedImage(image.id, tuple(image.plain_names) or image.digests, copy, tagged)


class ImageCache:
    """A file is named after its image, the archive that it came from if any, and the engine's store."""

    def __init__(self, state: Path) -> None:
        self.folder = state / FOLDER

    def add(self, engine: Engine, image: CachedImage, archive: str, *, is_brought: bool) -> None:
        store = _store_of(engine)
        self.folder.mkdir(exist_ok=True)
        entry = _Entry(image, store, this_host(), is_brought)
        files.write(self.folder / f"{stem(image.id)}-{archive}-{store}.json", entry)

    def ours(self, engine: Engine) -> set[str]:
        """The ids of the images that we have brought, and that nobody has made their own since."""
        store = _store_of(engine)
        entries = (entry for _, entry in self._entries(f"-{store}."))
        return {stem(entry.image.id) for entry in entries if _as_we_left_it(engine, entry)}

    def from_archive(self, archive: str) -> list[str]:
        """The ids that it has had on any node."""
        return list({entry.image.id for _, entry in self._entries(f"-{archive}-")})

    def add_file(self, path: Path) -> None:
        """Before it is made. Other tools may keep their images in a folder of the same name."""
        self.folder.mkdir(exist_ok=True)
        _note_on(path).touch()

    def remove_file(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        _note_on(path).unlink(missing_ok=True)

    def use(self, image: CachedImage) -> None:
        for path in self._paths(stem(image.id)):
            with trace.ignoring(OSError):
                os.utime(path)

    def unused(self, seconds: float, *, any_host: bool) -> Iterator[tuple[str, Remover]]:
        """Another host's are for this one to remove only if the two share an engine, and finding that out is slow."""
        names = files.names(self.folder)
        cutoff = nfs.server_time(self.folder) - seconds if names else 0
        old = [self.folder / name for name in names if (self.folder / name).lstat().st_mtime < cutoff]
        for path in old:
            if path.suffix == SIF and _note_on(path).name in names:
                yield f"the image {path.name}", partial(self.remove_file, path)
        entries = _read(path for path in old if path.suffix == ".json")
        due = [(path, entry) for path, entry in entries if any_host or entry.host == this_host()]
        for engine in Engine.installed() if due else ():
            with trace.ignoring(AicrunError):
                store = _store_of(engine)
                for path, entry in due:
                    if entry.store == store and not _is_in_use(engine, entry.image):
                        what = f"the image {', '.join(entry.image.names) or stem(entry.image.id)}"
                        what = what if _as_we_left_it(engine, entry) else f"the note on {what}"
                        yield what, partial(_remove, engine, path, entry, cutoff)

    def _paths(self, part: str) -> list[Path]:
        return [self.folder / name for name in files.names(self.folder) if part in name and name.endswith(".json")]

    def _entries(self, part: str) -> Iterator[tuple[Path, _Entry]]:
        return _read(self._paths(part))


def _read(paths: Iterable[Path]) -> Iterator[tuple[Path, _Entry]]:
    for path in paths:
        with trace.ignoring(AicrunError):
            if entry := files.read(path, _Entry):
                yield path, entry


def _note_on(file: Path) -> Path:
    return file.with_name(file.name + _NOTE)


def _as_we_left_it(engine: Engine, entry: _Entry) -> CachedImage | None:
    """The very copy that we have brought, unless somebody has given it a name of their own."""
    present = look_up(engine, entry.image.id) if entry.is_brought else None
    is_same = present and present.is_same_copy(entry.image) and set(present.names) <= set(entry.image.names)
    return present if is_same else None


def _remove(engine: Engine, path: Path, entry: _Entry, cutoff: float) -> str | None:
    present, status = _as_we_left_it(engine, entry), nfs.status(path)
    if status is None or status.st_mtime >= cutoff:
        return "another run has got to it first"
    if present:
        reply = engine.call("rmi", "--no-prune", *(present.names or [present.id]), timeout=600, lengthy=True)
        if reply.code:
            return reply.complaint
    path.unlink(missing_ok=True)
    return None


def _is_in_use(engine: Engine, image: CachedImage) -> bool:
    if (present := Store(engine).inspect(image.id)) and present.pins:
        return True
    return bool(present and engine.answer("ps", "--all", "--quiet", f"--filter=ancestor={image.id}").strip())


def _store_of(engine: Engine) -> str:
    question = "{{.ID}} {{.Name}} {{.DockerRootDir}}" if engine.kind == "docker" else "{{.Store.GraphRoot}}"
    return text.long_checksum(
        engine.answer("info", f"--format={question}") + (this_host() if engine.kind == "podman" else "")
    )


def stem(image_id: str) -> str:
    return image_id.removeprefix("sha256:")[:24]
