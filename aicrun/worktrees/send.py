"""--send: packing a local tree on the client, and unpacking it as a worktree."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

from aicrun import messages, programs
from aicrun.errors import UsageError, describe
from aicrun.waiting import Pause
from aicrun.worktrees import archive, listing, transfer
from aicrun.worktrees.archive import Entry
from aicrun.worktrees.git import Git
from aicrun.worktrees.source import Options
from aicrun.worktrees.transfer import Note


def entries(folder: str, options: Options, results: Iterable[str]) -> list[Entry]:
    """Return what to send. `results` are the folders of --collect-to, whose files would be collected again."""
    try:
        found = list(listing.entries(folder, options))
    except OSError as error:
        raise UsageError(f"--send {folder}: {describe(error)}.") from None
    for path in set(map(os.path.realpath, results)):
        if path.startswith(f"{os.path.realpath(folder)}/") and os.path.isdir(path) and not _has_tracked_files(path):
            count, found = len(found), [entry for entry in found if not f"{entry.path}/".startswith(f"{path}/")]
            if len(found) < count:
                messages.note(f"--send leaves out {os.path.relpath(path)}, which is for collected files")
    return found


def _has_tracked_files(folder: str) -> bool:
    return bool(programs.find("git") and Git().ask(Path(folder), "ls-files"))


def pack(sent: Sequence[Entry], writer: archive.Writer) -> Note:
    for entry in sent:
        if not entry.path:
            writer.add_data(entry.name, entry.data, entry.mode)
        elif writer.add(entry.name, entry.path) is None and ".git" in entry.name.split("/"):
            raise UsageError(f"--send: {entry.path} has gone, as in a `git gc`. Try again when that has ended.")
    return Note()


def unpack(stream: BinaryIO, target: Path, pause: Pause) -> None:
    """Unpack an archive into a new folder."""
    transfer.note_of(archive.Unpacker(str(target), guards_group=True).unpack(stream, transfer.ticking(pause)))
