"""Binds from a file server with root_squash, to which the engine and a container's root are nobody."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from aicrun import fs, text, trace
from aicrun.containers import daemon, helpers
from aicrun.containers.context import EngineUse
from aicrun.containers.engine import Engine
from aicrun.errors import AicrunError
from aicrun.programs import Reply
from aicrun.records.record import Record
from aicrun.records.verdict import Finding

MAY_OPEN = ".may-open"  # in a worktree that stays closed only until a container binds it


class Bind(NamedTuple):
    """A bind that cannot work if root is squashed. Only trying tells whether it is."""

    source: str
    obstacle: str  # the folder that is closed to others
    missing: bool  # the engine would have had to make it


def obstacle_to(source: Path) -> Path | None:
    """Return the folder that would stop the user `nobody` from reaching the source, or from making it."""
    for folder in reversed(source.parents):
        try:
            mode = folder.stat().st_mode
        except OSError:
            return None
        is_there = os.path.lexists(folder / source.relative_to(folder).parts[0])
        needed = stat.S_IXOTH if is_there else stat.S_IXOTH | stat.S_IWOTH
        if mode & needed != needed and fs.mount_of(folder).may_be_remote:
            return folder
    return None


def prepare_binds(record: Record, sources: Iterable[str]) -> None:
    """Let the engine through a worktree that allows it, and put any other obstacle on file.

    A shim becomes the engine's client, so only the exec above it learns that the command failed.
    """
    for source in sources:
        with trace.ignoring(OSError):  # The engine then reports the failed bind itself.
            if (obstacle := obstacle_to(Path(source))) and (obstacle / MAY_OPEN).exists():
                obstacle.chmod(obstacle.stat().st_mode | stat.S_IXGRP | stat.S_IXOTH)
            if obstacle := obstacle and obstacle_to(Path(source)):
                record.write(f"binds/{text.digest(source)}", Bind(source, str(obstacle), not os.path.exists(source)))


def explain_binds(record: Record) -> list[Finding]:
    """Return a finding if root_squash has stopped one of the binds on file."""
    with trace.ignoring(AicrunError, OSError):  # The command's failure stands without an explanation.
        engines = [use.engine for use in record.read_all("engines", EngineUse) if daemon.acts_as_root(use.engine)]
        if not engines:
            return []
        for bind in record.read_all("binds", Bind):
            is_there = os.path.exists(bind.source)
            if bind.missing and not is_there:
                summary = f"{bind.source} is missing, and a squashed root may not make it in {bind.obstacle}."
                return [Finding("root-squash", "code", summary, advice="Make it before the container starts.")]
            if is_there and was_denied(engines[0], bind.source, helpers.run(engines[0], bind.source, ["true"])):
                summary = f"{engines[0].kind} cannot bind {bind.source}: the file server squashes root (root_squash)."
                evidence = f"{bind.obstacle} is closed to others, and so to the engine"
                return [Finding("root-squash", "code", summary, evidence, advice(bind.obstacle))]
    return []


def advice(obstacle: Path | str) -> str:
    return f"Set `worktree_dir` to a place that others may enter, or let them through: chmod o+x {obstacle}"


def was_denied(engine: Engine, source: str, reply: Reply) -> bool:
    """Return whether the file server has denied a helper's bind. A site's plugin may use the same words."""
    is_refused = reply.code != 0 and "permission denied" in reply.err.lower()
    return is_refused and not helpers.denial(engine, helpers.binding(source))


def open_folders(engine: Engine, folder: str, owner: int) -> None:
    """Let everybody delete that user's files in the folder. A squashed root may not give them away."""
    command = ["find", helpers.TREE, "-type", "d", "-uid", str(owner), "-exec", "/bin/chmod", "0777", "{}", "+"]
    helpers.run(engine, folder, command, f"--user={owner}")
