"""aicrun's own code. A run works from a copy, so that an upgrade or a deleted venv does not reach it.

The copy is one archive in the state directory, named by its content, so a purge takes all of it or nothing. The
processes that a run starts look there first, and then in the installation. Those that live long hold it in memory.

A hidden link for each installation keeps the start quick. Its target is the archive's name, which spares the reading of
every source file, and its time says when the archive was last found sound.
"""

import binascii
import os
import sys
import time
import zipimport
from pathlib import Path

from aicrun import fs, text, trace

FOLDER, PREFIX, LINK_PREFIX = "code", "code-", ".installation-"
TOUCH_EVERY = 3600
_SOURCE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))  # a folder, or the archive

_archive = _SOURCE if os.path.basename(_SOURCE).startswith(PREFIX) and os.path.isfile(_SOURCE) else ""
_file_name = os.path.basename(_archive)  # found once, since the installation may be upgraded meanwhile
_in_memory = ""


def _find_interpreter() -> str:
    """Return the Python that the venv was made from, by the name that the venv uses: nodes may link it differently."""
    path = sys.executable
    while sys.prefix != sys.base_prefix and path.startswith(f"{sys.prefix}/"):
        if not os.path.islink(path):
            return str(getattr(sys, "_base_executable", path))
        path = os.path.normpath(os.path.join(os.path.dirname(path), os.readlink(path)))
    return path


INTERPRETER = _find_interpreter()


def ensure_copy(state: Path) -> None:
    """Store the copy unless it is there, and import from it from now on. Calling this again mends a purge.

    Where the copy cannot be written, the installation has to do.
    """
    global _archive, _file_name
    with trace.ignoring(OSError):
        link = None
        if not _file_name:
            _file_name, link = _name(state / FOLDER)
        target = state / FOLDER / _file_name
        if not _in_memory:
            _import_from(_load(target, link))
        if not os.path.lexists(target):
            # If another run is quicker, somebody may already be reading its copy.
            fs.publish_with_folder(target, fs.read(_in_memory), 0o600, replace=False)
        if (status := target.lstat()).st_uid == os.getuid():
            _archive = str(target)
            touch_if_old(target, status)


def search_path() -> list[str]:
    """Return the module search path for another process of this run. The node's Python has its own standard library."""
    standard = os.path.dirname(os.__file__)
    folders = dict.fromkeys(path for path in (_SOURCE, *sys.path) if path[:1] == "/")
    installed = [path for path in folders if path not in (standard, f"{standard}/lib-dynload") and os.path.isdir(path)]
    return [_archive, *installed] if _archive else installed


def resource(name: str) -> bytes:
    """Return the content of one of the package's files."""
    if archive := _in_memory or _archive:
        return zipimport.zipimporter(archive).get_data(f"aicrun/{name}")
    return Path(_SOURCE, "aicrun", name).read_bytes()


def touch_if_old(path: Path, status: os.stat_result) -> None:
    """Touch a file about once an hour, since a site's purge and our own cleanup take what looks unused."""
    if not is_young(status):
        os.utime(path)


def is_young(status: os.stat_result) -> bool:
    """Return whether a file has been touched within the last hour."""
    return time.time() - status.st_mtime <= TOUCH_EVERY


def _name(folder: Path) -> tuple[str, Path | None]:
    """Return the name of this installation's archive, and the link that has remembered it, if there was one."""
    ending = f"{sys.implementation.cache_tag}.{os.getuid()}.zip"
    # Installing or removing a library changes the folder that holds it.
    libraries = [os.stat(path).st_ctime_ns for path in sys.path if path.endswith("-packages") and os.path.isdir(path)]
    stamps = _SOURCE, ending, libraries, sorted(_stamps(f"{_SOURCE}/aicrun"))
    link = folder / (LINK_PREFIX + text.long_digest(repr(stamps)))
    with trace.ignoring(OSError):  # there is none at the first start
        return os.path.basename(os.readlink(link)), link
    from aicrun import packing

    name = f"{PREFIX}{packing.digest()}.{ending}"
    with trace.ignoring(OSError):  # another run was quicker, or the next one reads the files again
        os.makedirs(folder, exist_ok=True)
        os.symlink(name, link)
    return name, None


def _stamps(folder: str) -> list[tuple[str, int, int]]:
    """Return the name, size and change time of each file below a folder."""
    found = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                status = entry.stat()
                found.append((entry.name, status.st_size, status.st_ctime_ns))
            elif entry.name != "__pycache__":
                found += _stamps(entry.path)
    return found


def _load(stored: Path, link: Path | None) -> int:
    """Return a file in memory: the stored archive or the one that we run from, if sound, and else a new one."""
    held = fs.memory_file("aicrun-code")
    for path in (stored, Path(_archive)) if _archive else (stored,):
        with trace.ignoring(OSError):  # it is missing, or cannot be read
            if path.lstat().st_uid == os.getuid():
                if _copy(path, held, link):
                    return held
                path.unlink()  # a crash has damaged it
    from aicrun import packing

    os.ftruncate(held, 0)
    os.pwrite(held, packing.compiled(), 0)
    return held


def _copy(stored: Path, held: int, link: Path | None) -> bool:
    """Copy an archive, and return whether it is sound. Its checksum is verified unless the link is newer than it."""
    os.ftruncate(held, 0)
    os.lseek(held, 0, os.SEEK_SET)
    with open(stored, "rb", buffering=0) as file:
        is_verified = link is not None and link.lstat().st_mtime_ns > os.fstat(file.fileno()).st_ctime_ns
        stated, checksum = file.read(4), 0
        os.write(held, stated)
        while chunk := file.read(1 << 16):
            os.write(held, chunk)
            if not is_verified:
                checksum = binascii.crc32(chunk, checksum)
        if is_verified:
            return True
        if stated != checksum.to_bytes(4, "big"):
            return False
        with trace.ignoring(OSError):  # the next start verifies it again
            os.fsync(file.fileno())  # from here on no crash can damage it
            if link:
                os.utime(link, follow_symlinks=False)
    return True


def _import_from(held: int) -> None:
    """Make that archive the source of whatever this process has not imported yet."""
    global _in_memory
    _in_memory = f"/proc/self/fd/{held}"
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "aicrun" and hasattr(module, "__path__"):
            module.__path__ = [f"{_in_memory}/{name.replace('.', '/')}"]
    sys.path.insert(0, _in_memory)
