"""The stream in which files travel for --send and --sync: members, and then a note.

    member = head, name, blocks     A link's content is its target. The mode 0 says that the name has been removed.
    blocks = (length, bytes)..., 0  So a file that shrinks while it is read needs no padding.

It is not tar, which cannot say that a name is gone, and does not tell what state of a file it has read.
"""

import os
import stat
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

from aicrun.errors import AicrunError
from aicrun.worktrees.digests import Digest

BLOCK = 256 << 10
MODE_BITS = 0o171777  # the type, and all rights but set-user-id and set-group-id
_HEAD, _LENGTH = struct.Struct("!IIqII"), struct.Struct("!I")  # mode, group, seconds, nanoseconds, the name's length
_END = _LENGTH.pack(0)
_TOP = "\0"  # in a link's target it stands for the tree's own path, and no real target holds it
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class Entry(NamedTuple):
    """Something to send: the file, link or folder at `path`, or else a file with this data."""

    name: str
    path: str = ""
    data: bytes = b""
    mode: int = 0o644


class Member(NamedTuple):
    """Something that has been unpacked."""

    name: str
    mode: int
    digest: str


class Unreadable(OSError):
    """A file could not be opened. Nothing of it has been written, so the archive can go on."""


class Writer:
    """An archive that is being written, and is handed to `send` in parts."""

    def __init__(self, send: Callable[[bytes, bool], None]) -> None:
        """`send` gets each part, and whether that is the last."""
        self._send, self._buffer = send, bytearray()

    def add(self, name: str, path: str, tops: Sequence[str] = ()) -> tuple[os.stat_result, str] | None:
        """Add a file, link or folder, and return its status and digest. Return None for anything else, or nothing."""
        try:
            status, content = _open(path, tops)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise Unreadable(error.errno, error.strerror, path) from None
        if content is None:
            return None
        return status, self._add(name, status.st_mode & MODE_BITS, content, status.st_gid, status.st_mtime_ns)

    def add_data(self, name: str, data: bytes, mode: int) -> None:
        self._add(name, stat.S_IFREG | mode, iter([data]), os.getgid(), time.time_ns())

    def add_removal(self, name: str) -> None:
        self._add(name, 0, iter(()))

    def close(self, note: bytes) -> None:
        self._add("", 0, iter([note]))
        self._send(bytes(self._buffer), True)

    def _add(self, name: str, mode: int, content: Iterator[bytes], group: int = 0, mtime: int = 0) -> str:
        encoded, buffer, digest = os.fsencode(name), self._buffer, Digest(name)
        buffer += _HEAD.pack(mode, group, *divmod(mtime, 10**9), len(encoded)) + encoded
        for block in filter(None, content):
            digest.add(block)
            buffer += _LENGTH.pack(len(block))
            buffer += block
            if len(buffer) >= BLOCK:
                self._send(bytes(buffer), False)
                buffer.clear()
        buffer += _END
        return digest.text()


def digest_of(path: str, tops: Sequence[str] = ()) -> str:
    """Return the digest that this file, link or folder would have in an archive."""
    digest = Digest(path)
    for block in _open(path, tops)[1] or ():
        digest.add(block)
    return digest.text()


def _open(path: str, tops: Sequence[str]) -> tuple[os.stat_result, Iterator[bytes] | None]:
    """Return a path's status, and its content if it can travel. A link into any of `tops` will point into the copy."""
    status = os.lstat(path)
    if stat.S_ISREG(status.st_mode):
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        status = os.fstat(descriptor)  # on NFS it is fresh only now
        return status, _blocks_of_file(descriptor, status.st_size)
    if stat.S_ISLNK(status.st_mode):
        target = os.readlink(path)
        inside = (_TOP + target.removeprefix(top) for top in tops if f"{target}/".startswith(f"{top}/"))
        return status, iter([os.fsencode(next(inside, target))])
    return status, iter(()) if stat.S_ISDIR(status.st_mode) else None


def _blocks_of_file(descriptor: int, size: int) -> Iterator[bytes]:
    """Yield at most `size` bytes, since a process may still be adding to the file. Then close it."""
    try:
        while size and (block := os.read(descriptor, min(size, BLOCK))):
            size -= len(block)
            yield block
    finally:
        os.close(descriptor)


class Unpacker:
    """What unpacks an archive into a new folder. It writes only below folders that it has made, so never by a link.

    Folders stay open to their owner. `top` is where the files are going to be, for the links that point there. With
    `guards_group`, another group than the source's gets no more rights than everybody has.
    """

    def __init__(self, folder: str, top: str = "", *, guards_group: bool = False) -> None:
        self.members: list[Member] = []
        self._folder, self._top = folder, top or folder
        os.mkdir(folder, 0o700)
        status = os.stat(folder)
        self._group, self._inherited = status.st_gid if guards_group else None, status.st_mode & stat.S_ISGID
        self._made = {"", "."}

    def unpack(self, stream: BinaryIO, tick: Callable[[], None]) -> bytes:
        """Unpack all members, and return the note. `tick` is called all along, and may raise."""
        while True:
            mode, group, seconds, nanoseconds, length = _HEAD.unpack(_read(stream, _HEAD.size))
            name, content = os.fsdecode(_read(stream, length)), _blocks_of_member(stream, tick)
            if not name:
                return b"".join(content)
            if name != "." and not {"", ".", ".."}.isdisjoint(name.split("/")):
                raise AicrunError(f"the files have arrived damaged: {name!r} leads out of their folder.")
            if self._group not in (None, group):
                mode &= ~0o070 | (mode & 0o007) << 3
            self.members.append(Member(name, mode, self._make(name, mode, seconds * 10**9 + nanoseconds, content)))

    def _make(self, name: str, mode: int, mtime: int, content: Iterator[bytes]) -> str:
        path, digest = f"{self._folder}/{name}", Digest(name)
        if mode:
            self._make_folders(name if stat.S_ISDIR(mode) else name.rpartition("/")[0])
        if stat.S_ISREG(mode):
            descriptor = os.open(path, _NEW_FILE, 0o600)
            try:
                for block in content:
                    digest.add(block)
                    while block:
                        block = block[os.write(descriptor, block) :]
                os.fchmod(descriptor, stat.S_IMODE(mode))
                os.utime(descriptor, ns=(time.time_ns(), mtime))  # a purge takes what nobody has read for long
            finally:
                os.close(descriptor)
        else:
            digest.add(target := b"".join(content))
            if stat.S_ISLNK(mode):
                os.symlink(os.fsdecode(target).replace(_TOP, self._top), path)
                os.utime(path, ns=(time.time_ns(), mtime), follow_symlinks=False)
            elif mode:
                os.chmod(path, stat.S_IMODE(mode) | stat.S_IRWXU | self._inherited)
        return digest.text()

    def _make_folders(self, name: str) -> None:
        missing = []
        while name not in self._made:
            missing.append(name)
            name = name.rpartition("/")[0]
        for name in reversed(missing):
            os.mkdir(f"{self._folder}/{name}")  # this fails if a link has the name
            self._made.add(name)


def _blocks_of_member(stream: BinaryIO, tick: Callable[[], None]) -> Iterator[bytes]:
    while length := _LENGTH.unpack(_read(stream, _LENGTH.size))[0]:
        tick()
        yield _read(stream, length)


def _read(stream: BinaryIO, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise AicrunError("the files have arrived damaged: their end is missing.")
    return data
