"""Telling whether a job has made or changed anything in its worktree.

Each file is compared with what it was when the tree was made, so no two clocks are ever compared.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from aicrun import fs, waiting
from aicrun.records import nfs
from aicrun.worktrees import trees

_BASELINE = ".baseline"
# These are aicrun's own files, and what even `git status` rewrites. A commit shows in HEAD or in a ref.
_NO_RESULT = re.compile(r"^\.(baseline$|pin-|tmp/)|/\.git/(index$|objects/)")


def record_baseline(tree: Path) -> None:
    fs.publish(tree / _BASELINE, b"\n".join(_fingerprints(tree, [])))


def has_changed(tree: Path) -> bool:
    """Return whether a file is new or different. Without a baseline, nobody has asked for the tree to be watched."""
    baseline = tree / _BASELINE
    if nfs.is_absent(baseline):
        return False
    known = set(baseline.read_bytes().split())
    unreadable: list[OSError] = []
    return any(fingerprint not in known for fingerprint in _fingerprints(tree, unreadable)) or bool(unreadable)


def _fingerprints(tree: Path, unreadable: list[OSError]) -> Iterator[bytes]:
    for entry in trees.walk(tree, unreadable):
        name = entry.path.removeprefix(f"{tree}/")
        if entry.is_dir(follow_symlinks=False) or _NO_RESULT.search(name):
            continue
        waiting.note_progress()
        try:
            opened = nfs.status(Path(entry.path)) if entry.is_file(follow_symlinks=False) else None
            status = opened or entry.stat(follow_symlinks=False)
        except OSError as error:
            unreadable.append(error)
            continue
        facts = f"{status.st_mode} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {name}"
        yield hashlib.blake2b(os.fsencode(facts), digest_size=8).hexdigest().encode()
