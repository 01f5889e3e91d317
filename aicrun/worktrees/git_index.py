"""Git's index, as far as --sync has to understand it. Besides what is staged, it notes each file's inode and times."""

import hashlib
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path

from aicrun import fs, trace

MAGIC = b"DIRC\0\0\0"
MALFORMED = (ValueError, IndexError, struct.error)
_STATUS = struct.Struct("!10I")  # ctime and mtime with nanoseconds, device, inode, mode, owner, group, size
_FIXED_BYTES, _EXTENDED, _NAME_LENGTH = 62, 0x4000, 0xFFF  # of an entry
_CHECKSUM_BYTES, _LARGEST = 20, 1 << 30


def staged(index: bytes) -> bytes:
    """Return the modes, objects, flags and names in an index, without the times and caches."""
    return b"".join(index[at + 24 : at + 28] + index[at + _STATUS.size : end + 1] for at, _, end in _entries(index))


def adopt(path: str) -> bool:
    """Make an index that has just arrived describe the copies of its files, and return whether it was rewritten.

    Otherwise `git diff-index` would call them all changed, and `git status` would put each through its filters.
    """
    if not path.endswith("/index") or "/.git/" not in path or os.path.islink(path):
        return False
    with trace.ignoring(OSError, *MALFORMED):  # git's next refresh does the same
        own, index, top = os.stat(path), bytearray(fs.read(path, _LARGEST)), _work_tree(Path(path).parent)
        if index[:8] not in (MAGIC + b"\2", MAGIC + b"\3") or not index.endswith(_checksum(index)):
            return False
        for at, name, end in _entries(bytes(index)):
            with trace.ignoring(OSError):  # the file has been removed
                _note_status(index, at, os.lstat(top + index[name:end]))
        index[-_CHECKSUM_BYTES:] = _checksum(index)
        fs.publish(Path(path), bytes(index), own.st_mode & 0o777)
        os.utime(path, ns=(own.st_atime_ns, own.st_mtime_ns))  # git distrusts entries that are no older than this
        return True
    return False


def _checksum(index: bytearray) -> bytes:
    return hashlib.sha1(index[:-_CHECKSUM_BYTES], usedforsecurity=False).digest()


def _note_status(index: bytearray, at: int, file: os.stat_result) -> None:
    """Give an entry the file's inode, owner and ctime, unless its size or mtime shows an edit."""
    noted = _STATUS.unpack_from(index, at)
    times = (*divmod(file.st_ctime_ns, 10**9), *divmod(file.st_mtime_ns, 10**9))
    fields = (*times, file.st_dev, file.st_ino, noted[6], file.st_uid, file.st_gid, file.st_size)
    found = tuple(field & 0xFFFFFFFF for field in fields)
    if (found[2:4], found[9]) == (noted[2:4], noted[9]):
        _STATUS.pack_into(index, at, *found)


def _work_tree(git_dir: Path) -> bytes:
    """Return the folder that a git directory is about, with a slash. A submodule's config names it."""
    named = re.search(rb"(?m)^\tworktree = (.*)", fs.read(git_dir / "config"))
    return os.path.join(os.fsencode(git_dir), named[1] if named else b"..", b"")


def _entries(index: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield where each entry begins, and where its name begins and ends. Version 4 has only part of a name there."""
    (version, count), at = struct.unpack_from("!II", index, 4), 12
    for _ in range(count):
        [flags] = struct.unpack_from("!H", index, at + _FIXED_BYTES - 2)
        name = at + _FIXED_BYTES + (2 if flags & _EXTENDED else 0)
        end = index.index(0, name + (version == 4))  # there a number comes first, which may be 0
        if version != 4 and min(end - name, _NAME_LENGTH) != flags & _NAME_LENGTH:
            raise ValueError("its objects have longer names than SHA-1's")
        yield at, name, end
        at = end + 1 if version == 4 else at + (end - at + 8) // 8 * 8
    if index.startswith(b"link", at) or not (len(index) == at + _CHECKSUM_BYTES or index[at : at + 4].isalpha()):
        raise ValueError("it is split, or has another layout")
