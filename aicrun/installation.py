"""aicrun's own code. A run works from a copy, so that an upgrade or a deleted venv does not reach it.

The copy is one archive in the state directory, so a purge takes all of it or nothing. The processes that a
run starts look there first, and then in the installation. Those that live long also hold it in memory.
"""

import binascii
import os
import sys
import time
import zipimport
from pathlib import Path

from aicrun import drafts, limits, memory, text, trace

FOLDER, PREFIX = "code", "code-"
TOUCH_EVERY = 3600
_SOURCE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))  # a folder, or the archive

_archive = _SOURCE if os.path.basename(_SOURCE).startswith(PREFIX) and os.path.isfile(_SOURCE) else ""
_in_memory = ""


def keep(state: Path) -> None:
    """Where the copy cannot be written, the installation has to do. Calling this again mends a purge."""
    global _archive
    with trace.ignoring(OSError):
        target = state / FOLDER / (os.path.basename(_archive) if _in_memory and _archive else _name())
        if not _in_memory:
            _import_from(_in_memory_from(target))
        if not os.path.lexists(target):
            # If another run is quicker, somebody may already be reading its copy.
            drafts.publish_with_folder(target, limits.read(_in_memory), 0o600, replace=False)
        if (status := target.lstat()).st_uid == os.getuid():
            _archive = str(target)
            keep_young(target, status)


def search_path() -> list[str]:
    """For another process of this run. The node's Python brings its own standard library."""
    standard = os.path.dirname(os.__file__)
    folders = dict.fromkeys(path for path in (_SOURCE, *sys.path) if path[:1] == "/")
    installed = [path for path in folders if path not in (standard, f"{standard}/lib-dynload") and os.path.isdir(path)]
    return [_archive, *installed, f"{_archive}/libraries"] if _archive else installed


def resource(name: str) -> bytes:
    """A file of the package."""
    if archive := _in_memory or _archive:
        return zipimport.zipimporter(archive).get_data(f"aicrun/{name}")
    return Path(_SOURCE, "aicrun", name).read_bytes()


def _find_interpreter() -> str:
    """The one that the venv was made from, by the name that the venv knows it by: nodes may link that differently."""
    path = sys.executable
    while sys.prefix != sys.base_prefix and path.startswith(f"{sys.prefix}/"):
        if not os.path.islink(path):
            return str(getattr(sys, "_base_executable", path))
        path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
    return path


INTERPRETER = _find_interpreter()


def keep_young(path: Path, status: os.stat_result) -> None:
    """A site's purge, and our own ageing, take what looks unused."""
    if not is_young(status):
        os.utime(path)


def is_young(status: os.stat_result) -> bool:
    return time.time() - status.st_mtime <= TOUCH_EVERY


def _name() -> str:
    if _archive:
        stem = os.path.basename(_archive).partition(".")[0]
    else:
        stem = PREFIX + text.long_digest(repr((_SOURCE, sorted(_stamps(f"{_SOURCE}/aicrun")))))
    return f"{stem}.{sys.implementation.cache_tag}.zip"


def _stamps(folder: str) -> list[tuple[str, int, int]]:
    found = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                status = entry.stat()
                found.append((entry.name, status.st_size, status.st_ctime_ns))
            elif entry.name != "__pycache__":
                found += _stamps(entry.path)
    return found


def _in_memory_from(stored: Path) -> int:
    """A file in memory: the stored archive if that is sound, and else a new one."""
    held = memory.new_file("aicrun-code")
    with trace.ignoring(OSError):
        if stored.lstat().st_uid == os.getuid():
            if _copy(stored, held):
                return held
            stored.unlink()  # a crash has damaged it
    from aicrun import packing

    archive = packing.archive()
    os.ftruncate(held, 0)
    os.pwrite(held, binascii.crc32(archive).to_bytes(4, "big") + archive, 0)  # a zip file may begin with anything
    return held


def _copy(stored: Path, held: int) -> bool:
    """Returns whether its checksum is right."""
    with open(stored, "rb", buffering=0) as file:
        stated, checksum = file.read(4), 0
        os.write(held, stated)
        while chunk := file.read(1 << 16):
            checksum = binascii.crc32(chunk, checksum)
            os.write(held, chunk)
    return stated == checksum.to_bytes(4, "big")


def _import_from(held: int) -> None:
    """What this process has not imported yet comes from there from now on."""
    global _in_memory
    _in_memory = f"/proc/self/fd/{held}"
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "aicrun" and hasattr(module, "__path__"):
            module.__path__ = [f"{_in_memory}/{name.replace('.', '/')}"]
    sys.path.append(f"{_in_memory}/libraries")
