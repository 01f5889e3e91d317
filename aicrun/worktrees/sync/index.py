"""One side's memory of the state on which both have last agreed, and finding what has changed since."""

import json
import os
import stat
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from aicrun import fs, trace
from aicrun.errors import Damaged
from aicrun.records import nfs
from aicrun.worktrees import archive
from aicrun.worktrees.sync.rules import Rules, Version

Stamp = tuple[int, int, int, int, int]
_LARGEST = 4 << 30
_TRAVELLING = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


class Known(NamedTuple):
    """A file as it was when it last travelled. Only this side's own times are in it, so no two clocks are compared."""

    mode: int
    size: int
    mtime: int
    inode: int
    ctime: int  # 0 if the stamp proves nothing, and the content has to be read
    digest: str

    @property
    def version(self) -> Version:
        return Version(self.mode, self.digest)


class Changes(NamedTuple):
    """How a tree differs from the index."""

    changed: dict[str, int]  # with their sizes
    removed: list[str]
    unreadable: list[OSError]


def stamp_of(status: os.stat_result) -> Stamp:
    """Return the first fields of `Known`. A folder's times change with its files, so only its mode counts."""
    mode = status.st_mode & archive.MODE_BITS
    if stat.S_ISDIR(mode):
        return mode, 0, 0, 0, 0
    return mode, status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns


def known(status: os.stat_result, digest: str, now: float) -> Known:
    """Describe a file. One that has changed in the file system's present tick may do so again and keep its stamp."""
    found = Known(*stamp_of(status), digest)
    return found._replace(ctime=0) if status.st_ctime >= now else found


def load(path: Path) -> Any:
    """Return the value in one of a side's files, or None if there is no such file."""
    try:
        return json.loads(nfs.attempt(path, lambda: fs.read(path, _LARGEST)))
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise Damaged(f"{path} is damaged: {error}") from None


def store(path: Path, value: Any) -> None:
    fs.publish(path, json.dumps(value, separators=(",", ":")).encode())


class Index:
    """The agreed state of the tree `top`, by name. `path` is its file.

    Files keep their age when they travel, so a purge of old files on the cluster may take some. That must not pass for
    the job's own removals, which the runner would repeat. So with `may_be_purged` the index is as old as the oldest.
    """

    def __init__(self, top: str, path: Path, *, may_be_purged: bool) -> None:
        self.top, self.path, self._may_be_purged = top, path, may_be_purged
        self.tops = (top, os.path.realpath(top))
        stored = load(path)
        if stored is None:
            raise Damaged(f"{path} is gone, as after a purge of old files, so nobody knows what has changed in {top}.")
        self.entries = {name: Known._make(fields) for name, fields in stored.items()}

    def save(self) -> None:
        store(self.path, self.entries)
        if self._may_be_purged and (times := [entry.mtime for entry in self.entries.values() if entry.inode]):
            os.utime(self.path, ns=(time.time_ns(), min(times)))

    def digest_of(self, name: str) -> str:
        return archive.digest_of(f"{self.top}/{name}", self.tops)

    def version_of(self, name: str) -> Version | None:
        """Return what has this name now. Its folder must be known to be no link."""
        try:
            stamp, entry = stamp_of(os.lstat(f"{self.top}/{name}")), self.entries.get(name)
        except FileNotFoundError:
            return None
        return entry.version if entry and entry[:5] == stamp else Version(stamp[0], self.digest_of(name))

    def scan(self, rules: Rules, tick: Callable[[], None], now: float, *, opens: bool = False) -> Changes:
        """Return what has changed. `opens` is for files that another host may have written, which NFS would hide."""
        changed, entries, is_stale = {}, self.entries, False
        unseen = set(entries)
        unreadable: list[OSError] = []
        for name, status in self._walk(rules, tick, unreadable):
            if opens and stat.S_ISREG(status.st_mode):
                status = nfs.status(Path(self.top, name)) or status
            unseen.discard(name)
            stamp, entry = stamp_of(status), entries.get(name)
            if entry and entry[:5] == stamp:
                continue
            if entry and entry[:3] == stamp[:3] and self._has_content(name, entry.digest):
                entries[name], is_stale = known(status, entry.digest, now), True
            else:
                changed[name] = stamp[1]
            tick()
        if is_stale:
            self.save()
        hidden = tuple(f"{error.filename}/" for error in unreadable)  # what cannot be seen is not gone
        return Changes(changed, [name for name in unseen if not f"{self.top}/{name}/".startswith(hidden)], unreadable)

    def _has_content(self, name: str, digest: str) -> bool:
        with trace.ignoring(OSError):  # whoever packs it meets that again
            return self.digest_of(name) == digest
        return False

    def _walk(
        self, rules: Rules, tick: Callable[[], None], unreadable: list[OSError]
    ) -> Iterator[tuple[str, os.stat_result]]:
        """Yield all that can travel, following no link. Sockets, pipes and devices cannot."""
        folders = [""]
        while folders:
            folder = folders.pop()
            tick()
            try:
                listing = list(_statuses(f"{self.top}/{folder}"))
            except OSError as error:
                if not folder:
                    raise
                unreadable.append(OSError(error.errno, error.strerror, f"{self.top}/{folder[:-1]}"))
                continue
            for name, status in listing:
                name, kind = folder + name, stat.S_IFMT(status.st_mode)
                if kind in _TRAVELLING and not rules.leaves_out(name, kind == stat.S_IFDIR):
                    yield name, status
                    if kind == stat.S_IFDIR:
                        folders.append(f"{name}/")


def _statuses(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in os.listdir(descriptor):
            try:
                yield name, os.lstat(name, dir_fd=descriptor)
            except FileNotFoundError:  # it has just been removed
                continue
    finally:
        os.close(descriptor)
