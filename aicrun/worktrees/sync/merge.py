"""Moving the other side's changes from a staging folder into a tree, by renames alone.

Nothing is written through a link, and no version that the other side lacks is removed. A merge that was cut short can
be made again.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterable

from aicrun import trace, waiting
from aicrun.worktrees.archive import Member
from aicrun.worktrees.sync import index as indexes
from aicrun.worktrees.sync.index import Index, Known
from aicrun.worktrees.sync.rules import Version, decide

_LONGEST_BASE = 240  # a name has up to 255 bytes, and that of a version which is set aside needs a suffix


class Merge:
    """One merge. `reclaim` is called with a folder that another user's container has made, and that must change."""

    def __init__(self, index: Index, staging: str, *, is_runner: bool, reclaim: Callable[[str], None]) -> None:
        self.refused: list[str] = []  # the names that could not be changed
        self.troubles: list[str] = []  # why, and the conflicts
        self.statuses: dict[str, tuple[os.stat_result, str]] = {}  # of what has been taken, with its digest
        self._index, self._staging, self._is_runner, self._reclaim = index, staging, is_runner, reclaim
        self._entered: set[str] = set()  # the folders that are known to be no links, and open to us
        self._modes: dict[str, int] = {}  # that folders get at the end

    def run(self, members: Iterable[Member]) -> None:
        """Merge the members, which begin with the removals, the deepest first."""
        for member in members:
            waiting.note_progress()
            try:
                self._merge(member)
            except OSError as error:
                self.refused.append(member.name)
                self.troubles.append(f"{member.name}: {error.strerror}")
        for name, mode in sorted(self._modes.items(), reverse=True):
            with trace.ignoring(OSError):  # the folder is another user's
                os.chmod(self._path(name), stat.S_IMODE(mode) | os.lstat(self._path(name)).st_mode & stat.S_ISGID)
                if name in self.statuses:
                    self.statuses[name] = os.lstat(self._path(name)), self.statuses[name][1]

    def _merge(self, member: Member) -> None:
        name, entries = member.name, self._index.entries
        theirs = Version(member.mode, member.digest) if member.mode else None
        agreed = entries[name].version if name in entries else None
        ours = self._index.version_of(name) if self._enter(_folder_of(name), makes=False) else None
        if ours and name in self._modes:
            ours = ours._replace(mode=self._modes[name])
        decision = decide(agreed, ours, theirs)
        if decision == "take":
            self._take(member, ours)
        elif decision == "conflict":
            self._resolve(member, ours)

    def _resolve(self, member: Member, ours: Version | None) -> None:
        """Keep both versions. An edit outweighs a removal. A folder keeps the name, or else the runner's file does."""
        name, we, they = member.name, *(("on the runner", "in the job")[:: 1 if self._is_runner else -1])
        if not member.mode:
            self._index.entries.pop(name, None)  # so it travels as a new file
            self.troubles.append(f"{name} was removed {they}, but changed {we}. It stays")
        elif ours is None:
            self._take(member, None)
            self.troubles.append(f"{name} was removed {we}, but changed {they}. It is back")
        elif stat.S_ISDIR(ours.mode) or (self._is_runner and not stat.S_ISDIR(member.mode)):
            self._keep_ours(member)
        else:
            self._set_aside(self._path(name), name, is_runners=self._is_runner)
            self._take(member, None)

    def _keep_ours(self, member: Member) -> None:
        self._set_aside(f"{self._staging}/{member.name}", member.name, is_runners=not self._is_runner)
        self._index.entries[member.name] = Known(member.mode, -1, 0, 0, 0, member.digest)  # so ours travels next

    def _set_aside(self, path: str, name: str, *, is_runners: bool) -> None:
        side = "runner" if is_runners else "job"
        folder, base = os.path.split(name)
        while len(os.fsencode(base)) > _LONGEST_BASE:
            base = base[:-1]
        other = os.path.join(folder, f"{base}.{side}-{os.urandom(3).hex()}")
        os.rename(path, self._path(other))
        self.troubles.append(f"{name} has changed on both sides. The {side}'s version is now {other}")

    def _take(self, member: Member, ours: Version | None) -> None:
        name, path, staged = member.name, self._path(member.name), f"{self._staging}/{member.name}"
        is_folder = bool(ours and stat.S_ISDIR(ours.mode))
        if is_folder and not stat.S_ISDIR(member.mode) and not self._remove_folder(name):
            if member.mode:
                self._keep_ours(member)
            return
        if ours and not is_folder and (not member.mode or stat.S_ISDIR(member.mode)):
            os.unlink(path)
        if not member.mode:
            self._index.entries.pop(name, None)
            return
        if stat.S_ISDIR(member.mode):
            self._enter(name, makes=True)
            self._modes[name] = member.mode
        elif ours != (member.mode, member.digest) or os.path.lexists(staged):  # else an earlier try has moved it
            self._enter(_folder_of(name), makes=True)
            os.rename(staged, path)
        self.statuses[name] = os.lstat(path), member.digest

    def _remove_folder(self, name: str) -> bool:
        """Remove a folder, and return whether it was empty. What it still holds is new here, or does not travel."""
        try:
            os.rmdir(self._path(name))
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:
                raise
            return False
        self._entered.discard(name)
        self._modes.pop(name, None)
        return True

    def _enter(self, folder: str, *, makes: bool) -> bool:
        """Open a folder and those above it for changes, and return whether it exists."""
        if folder in self._entered:
            return True
        parts = folder.split("/") if folder else []
        for name in ("/".join(parts[:depth]) for depth in range(len(parts) + 1)):
            if name not in self._entered and not self._open(name, makes=makes):
                return False
            self._entered.add(name)
        return True

    def _open(self, name: str, *, makes: bool) -> bool:
        path = self._path(name)
        if name and (os.path.islink(path) or not os.path.isdir(path)):
            if not makes:
                return False
            if os.path.lexists(path):
                self._set_aside(path, name, is_runners=self._is_runner)
            os.mkdir(path)
        if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
            status = os.stat(path)
            if status.st_uid == os.getuid():  # build tools leave read-only folders
                os.chmod(path, status.st_mode | stat.S_IRWXU)
                self._modes[name] = indexes.stamp_of(status)[0]
            else:
                self._reclaim(path)
        return True

    def _path(self, name: str) -> str:
        return f"{self._index.top}/{name}"


def _folder_of(name: str) -> str:
    return name.rpartition("/")[0]
