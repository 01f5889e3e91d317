"""--send: packing a local tree on the client, uploading it into the run's record, and unpacking it as a worktree."""

import os
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from aicrun import programs, text
from aicrun.errors import AicrunError, Unreachable, UsageError, describe
from aicrun.records import files, nfs
from aicrun.records.record import Record
from aicrun.waiting import Pause
from aicrun.worktrees import isolation

_LISTING = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
_GIT_TIMEOUT = 600

FOLDER = "sent"


class Upload:
    """One attempt to upload the archive. A lost connection may still be writing, so each has a draft of its own."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self._draft = record.path / FOLDER / f"{files.new_token()}.part"

    def add(self, part: bytes) -> None:
        """Append a part. An empty one is the end."""
        if self.record.sentinel():
            return
        self._draft.parent.mkdir(exist_ok=True)
        with open(self._draft, "ab") as draft:
            draft.write(part)
        if not part:
            os.replace(self._draft, archive_of(self.record))


def archive_of(record: Record) -> Path:
    return record.path / FOLDER / "tree.tar.gz"


def await_archive(record: Record, pause: Pause, timeout: float) -> Path:
    """Wait for the upload to end, and return the archive. Give up if it has not grown for `timeout` seconds."""
    sent, seen, since = archive_of(record), 0, time.monotonic()
    while not nfs.exists(sent):
        drafts = (nfs.status(sent.parent / name) for name in files.names(sent.parent))
        if (size := sum(draft.st_size for draft in drafts if draft)) != seen:
            seen, since = size, time.monotonic()
        elif time.monotonic() - since > timeout:
            raise Unreachable(f"nothing of the tree of --send has come for {text.duration(timeout)}.")
        pause(0.05)
    return sent


def pack(folder: str) -> BinaryIO:
    """Pack what git does not ignore into a nameless file, so that a reconnect sends the same and nothing is left."""
    if not os.path.isdir(folder):
        raise UsageError(f"--send {folder}: there is no such directory.")
    packed = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
            top = Path(folder).resolve()
            for name in _with_folders(_names_in(top)):
                archive.add(top / name, name, recursive=False, filter=_without_owner)
    except OSError as error:
        raise UsageError(f"--send {folder}: {describe(error)}.") from None
    return packed


def unpack(sent: Path, target: Path, pause: Pause) -> None:
    """Unpack an archive into a new folder. No member may lie outside it."""
    target.mkdir(mode=0o700)  # until the archive's first member gives it the source's mode
    group = target.stat().st_gid
    try:
        with tarfile.open(sent, "r:gz") as archive:
            archive.extraction_filter = lambda member, path: member  # links may lead anywhere, as in a checkout
            for member in archive:
                _must_stay_inside(member, target)
                if member.gid != group:  # what the source's group may do is not for this one
                    member.mode &= ~0o070 | (member.mode & 0o007) << 3
                member.gid = group
                archive.extract(member, target)
                pause(0)
    except (tarfile.TarError, EOFError) as error:
        raise AicrunError(f"the tree of --send has arrived damaged: {error}.") from None


def _must_stay_inside(member: tarfile.TarInfo, target: Path) -> None:
    for name in (member.name, *([member.linkname] if member.islnk() else [])):
        if not Path(os.path.realpath(target / name)).is_relative_to(os.path.realpath(target)):
            raise tarfile.TarError(f"{name!r} leads out of it")


def _without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    member.uid, member.uname, member.gname = 0, "", ""
    if member.isdir():
        member.mode |= 0o700  # its files are still to come
    return None if member.isdev() else member


def _with_folders(names: Iterator[str]) -> list[str]:
    """Put each folder before its files, so that it keeps its mode. Git lists only files."""
    found = {".": None}
    for name in names:
        if (os.path.dirname(name) or ".") not in found:
            found |= dict.fromkeys(map(str, reversed(Path(name).parents)))
        found[name] = None
    return list(found)


def _names_in(top: Path) -> Iterator[str]:
    """Yield the names to send. Git lists a nested repository as one name, and a deleted file as if it were there."""
    for name in _listed(top):
        path = top / name
        if os.path.realpath(path.parent) != str(path.parent) or nfs.is_absent(path):
            continue
        yield name
        if path.is_dir() and not path.is_symlink():
            yield from (f"{name}/{below}" for below in _names_in(path))


def _listed(top: Path) -> list[str]:
    """Return the names that git does not ignore in a folder, which need not be a repository."""
    if programs.find("git") is None:
        if (top / ".gitignore").exists() or isolation.is_in_repository(top):
            raise UsageError(f"--send needs git to tell which files in {top} are ignored, and git is not on PATH.")
        return sorted(os.listdir(top))
    inside = _git(top, "rev-parse", "--show-prefix")
    if inside.code and "not a git repository" not in inside.err:
        raise UsageError(f"--send: git cannot list the files in {top}.", inside.complaint)
    # A folder that its repository ignores as a whole, such as build/, is sent because it was asked for.
    if inside.code == 0 and _git(top, "check-ignore", "--quiet", ".").code:
        names = _names(_git(top, *_LISTING))
        if names != ["."]:  # that is a submodule which was never checked out
            return names
    with tempfile.TemporaryDirectory() as empty:
        _git(Path(empty), "init", "--quiet", "--bare")
        return _names(_git(top, f"--git-dir={empty}", "--work-tree=.", *_LISTING))


def _names(reply: programs.Reply) -> list[str]:
    """Parse git's listing. Git only warns of a folder or a .gitignore that it cannot read, so a warning is an error."""
    if reply.code or reply.err.strip():
        raise UsageError(
            "--send: git cannot list all the files.", reply.complaint, "Make them readable, or have git ignore them."
        )
    return sorted({name.rstrip("/") for name in reply.out.split("\0") if name})


def _git(folder: Path, *arguments: str) -> programs.Reply:
    """Run git with no trace, which would pass for a complaint."""
    env = {name: value for name, value in isolation.environment().items() if not name.startswith("GIT_TRACE")}
    env["LC_ALL"] = "C"
    return programs.call(["git", *arguments], env=env, cwd=str(folder), timeout=_GIT_TIMEOUT)
