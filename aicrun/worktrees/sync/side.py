"""One side of --sync. The runner and the job are alike, and talk in archives, each of which ends with a `Note`.

                     job                              runner
    before a step    what it has merged last    ->
                                                <-    its changes
    after it         what it has merged last    ->
                                                <-    what it has merged last
                     its changes, if any        ->
                                                <-    that it has merged them

Changes count as agreed only once the other side has said that it has merged them. Until then each scan finds them
again, so a transfer may be cut at any point. They are merged only once they are all there, and a merge is on file
before it begins, for whoever comes next to finish.

A side's folder holds `index`; `sent`, the changes that await their receipt; `receipt`; and `merge`. Other
files there only keep warnings from being repeated.
"""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from aicrun import fs, text, trace, waiting
from aicrun.errors import AicrunError, describe
from aicrun.records import files, nfs
from aicrun.worktrees import archive, folders, git_index, transfer
from aicrun.worktrees.archive import Member
from aicrun.worktrees.sync import index as indexes
from aicrun.worktrees.sync.index import Changes, Index, Known
from aicrun.worktrees.sync.merge import Merge
from aicrun.worktrees.sync.rules import Rules
from aicrun.worktrees.transfer import Note, Receipt

STAGING = ".aicrun-sync"
_LOST = "lost"  # in place of a receipt's id: this side has nothing any more


class Side:
    """The tree `top`, whose state is in `folder`. It is good for as long as the caller holds a lock on that.

    `tick` is called all along and may raise. `reclaim` is as for `Merge`.
    """

    def __init__(
        self,
        top: str,
        folder: Path,
        rules: Rules,
        *,
        is_runner: bool = False,
        tick: Callable[[], None] = lambda: None,
        reclaim: Callable[[str], None] = lambda folder: None,
    ) -> None:
        self.top, self.folder, self.rules = top, folder, rules
        self._is_runner, self._tick, self._reclaim = is_runner, tick, reclaim

    @functools.cached_property
    def index(self) -> Index:
        return Index(self.top, self.folder / "index", may_be_purged=not self._is_runner)

    @property
    def receipt(self) -> Receipt:
        return files.read(self.folder / "receipt", Receipt) or Receipt()

    def start(self) -> None:
        """Begin with nothing agreed."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        indexes.store(self.folder / "index", {})

    def start_anew(self) -> None:
        """Make a tree that has vanished, and have the other side send it all again. That side loses nothing."""
        files.write(self.folder / "receipt", Receipt(_LOST))
        (self.folder / "sent").unlink(missing_ok=True)
        self.start()
        os.mkdir(self.top)

    def scan(self, *, opens: bool = False) -> Changes:
        return self.index.scan(self.rules, self._tick, self._now(), opens=opens)

    def pack(self, changes: Changes, writer: archive.Writer) -> str:
        """Add the changes to an archive, and return their id if there are any. Unreadable files join those listed."""
        sent: dict[str, Known | None] = dict.fromkeys(sorted(changes.removed, reverse=True))
        for name in sent:
            writer.add_removal(name)
        now = self._now() if changes.changed else 0
        for name in sorted(changes.changed):
            try:
                if added := writer.add(name, f"{self.top}/{name}", self.index.tops):
                    sent[name] = indexes.known(*added, now)
            except archive.Unreadable as error:
                changes.unreadable.append(error)
        if not sent:
            return ""
        token = files.new_token()
        indexes.store(self.folder / "sent", [token, sent])
        return token

    def unconfirmed(self) -> str | None:
        """Return the id of the changes that await their receipt, if any do."""
        sent = indexes.load(self.folder / "sent")
        return sent[0] if sent else None

    def newly_unreadable(self, changes: Changes) -> list[str]:
        """Return the lines that name what could not be read, unless an earlier step has."""
        found, path = set(map(describe, changes.unreadable)), self.folder / "unreadable"
        if new := sorted(found.difference(indexes.load(path) or ()) if found else ()):
            indexes.store(path, sorted(found))
        return text.first_few([line.removeprefix(f"{self.top}/") for line in new])

    def receive(self, stream: BinaryIO) -> Note:
        """Read an archive of the other side, merge its changes, and return its note."""
        self.recover()
        try:
            unpacker = archive.Unpacker(str(self._staging), self.top)
            note = transfer.note_of(unpacker.unpack(stream, self._tick))
            self._confirm(note.receipt)
            # After a reconnect an archive may come twice, and a client that was suspended may have an outdated one.
            if note.id and note.follows == self.receipt.id:
                indexes.store(self.folder / "merge", [note.id, unpacker.members])
        finally:
            self.recover()
        return note

    def receive_first(self, stream: BinaryIO) -> None:
        """Make the tree from the first archive. Nobody else sees it yet, so it needs no staging."""
        self.start()
        unpacker = archive.Unpacker(self.top)
        note = transfer.note_of(unpacker.unpack(stream, self._tick))
        for name, mode, _ in reversed(unpacker.members):
            if mode & 0o700 != 0o700 and os.path.isdir(path := f"{self.top}/{name}") and not os.path.islink(path):
                os.chmod(path, mode)
        now = self._now()
        for name, _, digest in unpacker.members[1:]:  # the first is the tree itself
            git_index.adopt(f"{self.top}/{name}")
            self.index.entries[name] = indexes.known(os.lstat(f"{self.top}/{name}"), digest, now)
        self.index.save()
        files.write(self.folder / "receipt", Receipt(note.id))

    def recover(self) -> None:
        """Finish a merge that is on file, and remove what is staged."""
        if journal := indexes.load(self.folder / "merge"):
            if journal[0] != self.receipt.id:
                self._merge(journal[0], map(Member._make, journal[1]))
            (self.folder / "merge").unlink()
        if os.path.lexists(self._staging):
            folders.empty(self._staging, sparing="")
            self._staging.rmdir()

    def _merge(self, token: str, members: Iterable[Member]) -> None:
        merge = Merge(self.index, str(self._staging), is_runner=self._is_runner, reclaim=self._reclaim)
        merge.run(members)
        for name, (_, digest) in merge.statuses.items():
            if git_index.adopt(path := f"{self.top}/{name}"):
                merge.statuses[name] = os.lstat(path), digest
        now = self._now()
        self.index.entries |= {name: indexes.known(*taken, now) for name, taken in merge.statuses.items()}
        self.index.save()
        files.write(self.folder / "receipt", Receipt(token, tuple(merge.refused), tuple(merge.troubles[:100])))

    def _confirm(self, receipt: Receipt) -> None:
        """Take what the other side has merged as agreed."""
        token, sent = indexes.load(self.folder / "sent") or (None, {})
        if receipt.id == _LOST:
            self.index.entries.clear()
        elif receipt.id == token:
            for name in sent.keys() - receipt.refused:
                if sent[name]:
                    self.index.entries[name] = Known._make(sent[name])
                else:
                    self.index.entries.pop(name, None)
        else:
            return
        self.index.save()
        (self.folder / "sent").unlink(missing_ok=True)

    @functools.cached_property
    def _staging(self) -> Path:
        """The folder for files that have arrived. It is within the tree only if no rename leads there from outside."""
        is_near = os.stat(self.folder).st_dev == os.stat(self.top).st_dev
        return Path(
            self.folder if is_near and fs.mount_of(self.folder) == fs.mount_of(Path(self.top)) else self.top, STAGING
        )

    def _now(self) -> float:
        """Return the time by the clock that stamps the tree's files. A tree that is read-only has only this host's."""
        return nfs.now(self._staging.parent)


def holds_more_than_runner(top: str, folder: Path) -> bool:
    """Return whether the job's tree has a file that has not come back. In doubt it does."""
    with trace.ignoring(AicrunError, OSError):
        changes = Side(top, folder, Rules(""), tick=waiting.note_progress).scan(opens=True)
        return bool(changes.unreadable) or not all(os.path.isdir(f"{top}/{name}") for name in changes.changed)
    return os.path.exists(top)
