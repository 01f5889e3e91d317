"""The folders that --in-image adds to a container: its home, the scratch folder, caches, and the user's mounts."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from aicrun import trace
from aicrun.containers import daemon, helpers
from aicrun.containers.context import Context
from aicrun.containers.engine import Engine
from aicrun.containers.images.flags import InImage, Mount
from aicrun.errors import AicrunError
from aicrun.records.record import Record
from aicrun.runs import caches, environment, run_folders
from aicrun.worktrees import homes, reclaiming

HOME = "/aicrun/home"
ROOTS_HOME = "/root"
# An image may set these variables, or XDG_CACHE_HOME, and its programs would then pass their folder in ~/.cache by.
_CACHE_VARIABLES = {
    "ccache": "CCACHE_DIR",
    "huggingface": "HF_HOME",
    "pip": "PIP_CACHE_DIR",
    "torch": "TORCH_HOME",
    "uv": "UV_CACHE_DIR",
}


def planned(flags: InImage, context: Context, env: Mapping[str, str], home: str) -> list[Mount]:
    """Return the mounts, with `home` for a target's ~. Of several for one target, the last counts."""
    scratch = f"{context.run_folder}/{run_folders.SCRATCH}"
    ours = [Mount(scratch, scratch), *([] if flags.as_root else [Mount(str(_home(context)), HOME)])]
    given = (mount.here(home, env) for mount in flags.with_defaults(context.settings).mounts)
    chosen = {mount.target: mount for mount in (*ours, *given)}.values()
    for mount in chosen:
        if not (mount.is_cache or mount.source in (scratch, str(_home(context)))):
            mount.must_exist()
    # A dry run shows these paths, and `make` puts in the real ones.
    return [mount._replace(source=f"/CACHES/{mount.source}") if mount.is_cache else mount for mount in chosen]


def cache_variables(mounts: Sequence[Mount], home: str) -> dict[str, str]:
    """Return the variables that lead programs to those of these caches that lie in their usual places."""
    targets = {mount.target for mount in mounts if mount.is_cache}
    usual = {name: os.path.join(home, ".cache", folder) for folder, name in _CACHE_VARIABLES.items()}
    return {name: path for name, path in usual.items() if path in targets}


def make(
    given: Sequence[Mount], flags: InImage, context: Context, record: Record, engine: Engine | None
) -> tuple[Mount, ...]:
    """Make the folders for these mounts, and return the mounts with the paths of their caches."""
    home = _home(context)
    home.mkdir(mode=0o700, exist_ok=True)
    if context.settings.use_scratch and flags.as_root:  # Programs such as apt drop their rights, and need TMPDIR.
        Path(context.run_folder, run_folders.SCRATCH).chmod(0o711)
        Path(context.run_folder, run_folders.SCRATCH, environment.IN_SCRATCH["TMPDIR"]).chmod(0o1777)
    mounts = [_with_cache(mount, flags, context, record, engine) if mount.is_cache else mount for mount in given]
    mounts.sort(key=lambda mount: mount.target.count("/"))  # Apptainer binds in this order.
    points = [_make_mount_point(mount, mounts) for mount in mounts]
    for target in (found for word in flags.options for found in re.findall(f'{HOME}/([^:,"]+)', word)):
        (home / target).parent.mkdir(parents=True, exist_ok=True)
        points.append(home / target)
    homes.watch(home, record, context.settings, filter(None, points))
    return tuple(mounts)


def _home(context: Context) -> Path:
    return Path(context.run_folder, run_folders.HOME)


def _make_mount_point(mount: Mount, mounts: Sequence[Mount]) -> Path | None:
    """Make the mount's point if it lies in another mount. The engine would make it, and its parents, as root."""
    around = [other for other in mounts if other != mount and Path(mount.target).is_relative_to(other.target)]
    if not around or around[-1].read_only:
        return None
    point = Path(around[-1].source) / Path(mount.target).relative_to(around[-1].target)
    with trace.ignoring(OSError):  # Then the engine tries.
        if os.path.isdir(mount.source):
            point.mkdir(parents=True, exist_ok=True)
        elif not os.path.lexists(point):
            point.parent.mkdir(parents=True, exist_ok=True)
            point.touch()
    return point


def _with_cache(mount: Mount, flags: InImage, context: Context, record: Record, engine: Engine | None) -> Mount:
    """Return the mount of a cache, whose folder is given to the container's user.

    pip uses no cache that is another user's, even as root. So a folder of root's shows that root has written to it.
    """
    folder = caches.take(os.path.basename(mount.source), record, context.settings)
    is_own = folder.stat().st_uid == os.getuid()
    wants_root = flags.as_root and engine is not None and daemon.acts_as_root(engine)
    with trace.ignoring(AicrunError):  # A site may deny the helper. The cache then serves as far as its modes allow.
        if engine and wants_root and is_own and os.getuid():
            folder.chmod(0o777)  # Another run may be using it as the user.
            helpers.run(engine, str(folder), ["chown", "0:0", helpers.TREE], capabilities=["CHOWN"])
        elif not (wants_root or is_own):
            reclaiming.reclaim(folder.parent, Engine.installed())
    return Mount(str(folder), mount.target, mount.read_only)
