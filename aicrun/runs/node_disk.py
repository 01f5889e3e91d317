"""The places on a node's own disks where a user's runs keep files, and the locks that show those to be in use."""

import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from aicrun import fs, trace
from aicrun.containers import scratch
from aicrun.settings import Settings

_PLACES = ("/var/tmp", "/tmp")
_AS_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def bases(settings: Settings) -> list[Path]:
    """Return the user's folder in each place. The state directory is for a node that has no other."""
    if settings.scratch_dir:
        return scratch.homes([str(settings.path("scratch_dir"))])
    return scratch.homes([*_PLACES, str(settings.path("state_dir"))])


def best_first(settings: Settings, *, lasting: bool = False, bound: bool = False) -> Iterator[tuple[Path, fs.Mount]]:
    """Yield the bases with their file systems: a disk before memory, and the node's before a file server's.

    What is `lasting` must outlive the job, so for that a place that goes with the job comes last of all. So
    does a tmpfs of the job's own for what is to be `bound` into a container, since no daemon can reach that.
    """
    later = []
    for base in bases(settings):
        mount = fs.mount_of(base.parent)
        is_private = _is_job_private(base.parent, mount)
        is_shared = mount.may_be_remote or base.parent == settings.path("state_dir")
        is_unfit = is_private and (lasting or (bound and mount.kind == "tmpfs"))
        flaws = (is_unfit, is_shared, "noexec" in mount.options, mount.kind == "tmpfs", is_private)
        if any(flaws):
            later.append((flaws, base, mount))
        else:
            yield base, mount
    yield from ((base, mount) for _, base, mount in sorted(later, key=lambda place: place[0]))


def _is_job_private(place: Path, mount: fs.Mount) -> bool:
    """Return whether the place is a mount that the node's first process lacks, as job_container/tmpfs makes."""

    def mounts_there(process: str) -> list[list[bytes]]:
        rows = (line.split()[2:5] for line in fs.read(f"/proc/{process}/mountinfo").splitlines())
        return [row for row in rows if row[2] == os.fsencode(place)]

    with trace.ignoring(OSError):  # With hidepid there is nothing to compare with.
        return mount.point == place and mounts_there("self")[-1:] != mounts_there("1")[-1:]
    return False


def claim(base: Path) -> None:
    """Make one of the bases if it is missing, and refuse it unless it is private to the user."""
    if not base.parent.exists():
        base.parent.mkdir(parents=True, exist_ok=True)
    scratch.claim(base)


def hold(folder: Path) -> int:
    """Make a folder in a claimed base if it is missing, and return a descriptor whose lock keeps it there."""
    while True:
        with trace.ignoring(FileExistsError):
            folder.mkdir(mode=0o700)
        with trace.ignoring(FileNotFoundError):  # Another exec has removed it, since nobody held it yet.
            descriptor = os.open(folder, _AS_FOLDER)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if _is_still(folder, descriptor):
                return descriptor
            os.close(descriptor)


def release(descriptor: int) -> None:
    """Give up a lock of `hold`, also for the forks that share it."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


class IfUnused:
    """A context that says whether nobody holds a folder. If so, nobody can until it is left."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._descriptor: int | None = None

    def __enter__(self) -> bool:
        with trace.ignoring(OSError):  # It is held, or gone.
            self._descriptor = os.open(self.folder, _AS_FOLDER)
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return _is_still(self.folder, self._descriptor)
        return False

    def __exit__(self, *_: object) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


def _is_still(folder: Path, descriptor: int) -> bool:
    return os.path.lexists(folder) and os.path.samestat(folder.lstat(), os.fstat(descriptor))
