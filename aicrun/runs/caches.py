"""The folders of --cache, which stay on a node from run to run until they have long been unused."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from aicrun import text, trace
from aicrun.containers import scratch
from aicrun.errors import Refusal, collected
from aicrun.records import files
from aicrun.records.identity import this_host
from aicrun.records.record import Record
from aicrun.runs import node_disk
from aicrun.settings import Settings
from aicrun.worktrees import folders

_OWNER, _FILES = "cache", "files"
_held: dict[str, list[tuple[Path, int]]] = {}  # by the exec's token


def take(name: str, record: Record, settings: Settings) -> Path:
    """Return the folder of this cache, which is made if need be, and held until `release` or this process's end."""
    troubles: list[str] = []
    for base, mount in node_disk.best_first(settings, lasting=True):
        with collected(troubles):
            node_disk.claim(base)
            (parent := base / _parent_names()[mount.may_be_remote]).mkdir(exist_ok=True)
            cache = parent / name
            _held.setdefault(record.header.token, []).append((cache, node_disk.hold(cache)))
            if not folders.is_marked(cache, _OWNER):  # It is new, or a purge of old files has taken the marker.
                (cache / folders.MARKER).write_text(_OWNER)
            os.utime(cache / folders.MARKER)
            (cache / _FILES).mkdir(exist_ok=True)
            return cache / _FILES
    raise Refusal(f"there is no place for the cache {name} on {this_host()}.", *troubles, "Name one as `scratch_dir`.")


def _parent_names() -> tuple[str, str]:
    """Return the folder of caches on a local disk, and on a file server, where each host needs its own to lock."""
    return "caches", f"caches-{text.slug(this_host())}"


def release(record: Record) -> None:
    """Let go of the caches that an exec holds. Their age counts from now."""
    for cache, descriptor in _held.pop(record.header.token, ()):
        with trace.ignoring(OSError):  # Then it counts from the run's start.
            os.utime(cache / folders.MARKER)
        node_disk.release(descriptor)


def unused(settings: Settings, seconds: float) -> Iterator[Path]:
    """Yield this node's caches that no run holds, or has used for that long."""
    for base in node_disk.bases(settings):
        for parent in set(_parent_names()).intersection(scratch.names_in(base)):
            for cache in sorted((base / parent).iterdir()):
                with node_disk.IfUnused(cache) as is_unused:
                    is_due = is_unused and _is_older(cache, seconds)
                if is_due:
                    yield cache


def remove(cache: Path, seconds: float) -> str | None:
    """Remove a cache that is still unused, and return the trouble, if any."""
    from aicrun.worktrees import reclaiming

    with node_disk.IfUnused(cache) as is_unused:
        if not (is_unused and _is_older(cache, seconds)):
            return "another run has got to it first"
        cache = cache.rename(cache.with_name(f".{files.new_token()}"))  # No run must find half of it.
        return reclaiming.remove(cache, _OWNER)


def _is_older(cache: Path, seconds: float) -> bool:
    return folders.is_marked(cache, _OWNER) and (cache / folders.MARKER).stat().st_mtime <= time.time() - seconds
