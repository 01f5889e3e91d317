"""What a client gets besides the log and the verdict, as frames."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from aicrun import trace
from aicrun.head.attachments import frames
from aicrun.head.attachments.frames import Frame
from aicrun.head.tail import Tail
from aicrun.records.record import Record
from aicrun.records.sealing import Sealed

_MOST_FOLDERS = 1000


def collected(record: Record) -> Iterator[Frame]:
    from aicrun.head import collect

    for name, path in collect.held(record):
        yield frames.of_json("file", {"name": name, "executable": os.access(path, os.X_OK)})
        yield from (("data", chunk) for chunk in Tail(path).read())


def collected_now(root: Record, step: Record, patterns: Sequence[str]) -> Iterator[Frame]:
    """For a step. The worktree goes on, so the copy is not kept."""
    from aicrun.head import collect
    from aicrun.runs.plan import Plan
    from aicrun.worktrees import trees, worktree

    tree, plan = worktree.of(root), root.read("plan", Plan)
    collect.put_aside(step, tree.checkout if tree else Path(plan.cwd if plan else "/nowhere"), patterns)
    yield from collected(step)
    with trace.ignoring(OSError):
        trees.empty(step.path / collect.FOLDER, sparing="")


def written(root: Record) -> Iterator[Frame]:
    """What the commands of the last attempt have put in the CI step's files."""
    replaced = root.attempt().replaced
    for script in root.scripts():
        if script.header.parent not in replaced and (box := script.salvage("written", Sealed)):
            yield frames.of_json("written", box)


def folders(root: Record, depth: float = math.inf) -> Iterator[Frame]:
    """The worktree's, level by level. Each costs a call to the file server."""
    from aicrun.worktrees import worktree

    if tree := worktree.of(root):
        found = _folders_in(tree.checkout, "")
        for name in found:  # it grows as it is read
            if len(found) >= _MOST_FOLDERS or name.count("/") + 1 >= depth:
                break
            found += _folders_in(tree.checkout, f"{name}/")
        yield frames.of_json("folders", found[:_MOST_FOLDERS])


def _folders_in(top: Path, prefix: str) -> list[str]:
    with trace.ignoring(OSError), os.scandir(top / prefix) as entries:
        return sorted(prefix + e.name for e in entries if e.name != ".git" and e.is_dir(follow_symlinks=False))
    return []
