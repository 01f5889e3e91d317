"""An exec's folder on its node's disk, which holds AICRUN_SCRATCH and an image's home.

An exec shares its folder with its steps and tasks, under the same path on each node. The folder lasts for as long as
one of them holds its lock. The last to leave removes it, and after a kill the next teardown on that node does.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from aicrun import fs, text, trace
from aicrun.containers import scratch
from aicrun.containers.context import Context
from aicrun.errors import AicrunError, Refusal, collected
from aicrun.records import files
from aicrun.records.identity import Job, this_host
from aicrun.records.record import Record
from aicrun.runs import environment, node_disk
from aicrun.runs.world import World
from aicrun.settings import Settings
from aicrun.worktrees import folders

SCRATCH, HOME = "scratch", "home"
USED = "uses-disk"  # the mark of an exec whose folder is worth a cleanup job
_OWNER, _JOB = "folder of a run", "job.json"
_held: dict[str, tuple[Path, int]] = {}  # by the exec's token. Its watchdog inherits them.


def take(record: Record, settings: Settings, shared: str = "", *, in_image: bool = False) -> Path:
    """Make and hold the exec's folder, or this node's of the `shared` path, and return it."""
    name, troubles = os.path.basename(shared) or f"run-{record.header.token}", list[str]()
    places = node_disk.best_first(settings, bound=in_image)
    if shared:
        places = iter(sorted(places, key=lambda place: str(place[0] / name) != shared))
    for base, mount in places:
        with collected(troubles):
            node_disk.claim(base)
            folder = base / name
            if mount.may_be_remote and shared not in ("", str(folder)):  # Other nodes' tasks would not see our lock.
                folder = base / f"run-{text.long_digest(name + this_host())}"
            descriptor = node_disk.hold(folder)
            try:
                _set_up(folder, _owners()[mount.may_be_remote], settings)
            except OSError:
                node_disk.release(descriptor)
                raise
            _held[record.header.token] = folder, descriptor
            return folder
    raise Refusal(f"there is no place for AICRUN_SCRATCH on {this_host()}.", *troubles, "Name one as `scratch_dir`.")


def _set_up(folder: Path, owner: str, settings: Settings) -> None:
    """Mark the folder, and make those inside. With half a marker, as on a full disk, it could never be removed."""
    fs.publish(folder / folders.MARKER, owner.encode(), replace=False)
    (folder / SCRATCH).mkdir(mode=0o700, exist_ok=True)
    for inner in environment.IN_SCRATCH.values() if settings.use_scratch else ():
        (folder / SCRATCH / inner).mkdir(exist_ok=True)


def _owners() -> tuple[str, str]:
    """Return a marker's text on a local disk, and on a file server, where a lock proves nothing to other hosts."""
    return _OWNER, f"{_OWNER} on {this_host()}"


class Use:
    """A watch on an exec's folder, which puts on file that the command has begun to use it."""

    def __init__(self, record: Record, folder: str) -> None:
        self._record, self._unused = record, [f"{folder}/{SCRATCH}", f"{folder}/{HOME}"]

    def check(self) -> None:
        for path in self._unused:
            with trace.ignoring(OSError):  # There is no home without an image, and the next look tries again.
                if os.listdir(path):
                    self._record.mark(USED)
                    self._unused = []
                    return


def leave(record: Record, world: World, *, to_job: bool) -> list[str]:
    """Let go of the exec's folder, and remove the folders that nobody holds. Return what is left of its own.

    With `to_job` the folder stays for containers that last until the job ends.
    """
    token = record.header.token
    context = record.try_read("context", Context) if to_job or token not in _held else None
    own, descriptor = _held.pop(token, (Path(context.run_folder) if context and context.run_folder else None, None))
    if own is None:
        return []
    if to_job and context and context.allocation.job:
        files.write(own / _JOB, context.allocation.job)
    elif descriptor is not None and own.name.endswith(token):
        (own / _JOB).unlink(missing_ok=True)
    if descriptor is not None:
        node_disk.release(descriptor)
    trouble = None if to_job else remove(own, world)
    for folder in _listed(world.settings) if record.header.role not in ("task", "step") else ():
        with trace.ignoring(AicrunError, OSError):  # `cleanup --orphans` reports it.
            if folder != own:
                remove(folder, world)
    return [f"the folder {own} on {this_host()} could not be removed ({trouble})"] if trouble else []


def abandoned(world: World) -> Iterator[Path]:
    """Yield this node's folders whose runs are over."""
    for folder in _listed(world.settings):
        with node_disk.IfUnused(folder) as is_unused:
            is_due = is_unused and _owner(folder) and not _is_kept_for_job(folder, world)
        if is_due:
            yield folder


def remove(folder: Path, world: World) -> str | None:
    """Remove a folder unless it is in use, keeping any results in its home. Return the trouble, if any."""
    with node_disk.IfUnused(folder) as is_unused:
        if not is_unused or _is_kept_for_job(folder, world):
            return None
        if not (owner := _owner(folder)):
            with trace.ignoring(OSError):  # Only an empty one goes, whose maker was killed.
                folder.rmdir()
            return None
        if (folder / HOME).exists():
            from aicrun.worktrees import homes

            homes.keep_results(folder / HOME)
        if not folders.remove(folder, owner):
            return None
        from aicrun.worktrees import reclaiming

        return reclaiming.remove(folder, owner)


def _listed(settings: Settings) -> list[Path]:
    found = (base / name for base in node_disk.bases(settings) for name in scratch.names_in(base))
    return [path for path in found if re.fullmatch("run-[0-9a-f]{16}", path.name)]


def _owner(folder: Path) -> str | None:
    return next((owner for owner in _owners() if folders.is_marked(folder, owner)), None)


def _is_kept_for_job(folder: Path, world: World) -> bool:
    job = files.read(folder / _JOB, Job) if (folder / _JOB).exists() else None
    return job is not None and not world.has_ended(job)
