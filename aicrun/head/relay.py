"""The head node's part in --send and --sync: it stores the client's archives, and passes a step's own on to it."""

from collections.abc import Callable, Iterator
from pathlib import Path

from aicrun import waiting
from aicrun.errors import describe
from aicrun.head.frames import Frame
from aicrun.records import nfs
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.worktrees import archive, transfer


class Relay:
    """One connection's transfers. `cancel` ends the run or step if an archive cannot be stored or read."""

    def __init__(self, root: Record, cancel: Callable[[Verdict], None]) -> None:
        self._root, self._cancel = root, cancel
        self._wanted = transfer.TREE  # the name of the archive that the client sends next
        self._upload: transfer.Upload | None = None
        self._passed_on: set[str] = set()

    def lacks_tree(self) -> bool:
        return not (nfs.exists(self._root.path / transfer.FOLDER / transfer.TREE) or self._root.sentinel())

    def feed(self, kind: str, data: bytes) -> None:
        """Take a frame of the client's archive."""
        try:
            if kind == "first":
                self._discard()
                self._upload = transfer.Upload(self._root, self._wanted)
            elif self._upload:
                self._upload.add(data, kind == "last")
        except OSError as error:
            self._discard()
            self._cancel(Verdict.infrastructure("aicrun", f"the runner's files cannot be stored: {describe(error)}"))

    def questions(self, token: str) -> Iterator[Frame]:
        """Yield a step's archive if it awaits an answer: `archive` with what it is about, and then its `block`s.

        The last of those is empty.
        """
        for path in transfer.paths(self._root, token):
            if path.suffix == transfer.QUESTION and path.name not in self._passed_on:
                self._passed_on.add(path.name)
                self._wanted = path.stem + transfer.ANSWER
                yield from self._blocks(path)

    def _blocks(self, path: Path) -> Iterator[Frame]:
        try:
            with open(path, "rb") as file:
                yield "archive", path.name.split("-")[1].encode()
                while nfs.exists(path):  # the step removes it when it gives up
                    waiting.note_progress()
                    yield "block", (block := file.read(4 * archive.BLOCK))
                    if not block:
                        return
        except OSError as error:
            if nfs.exists(path):
                self._cancel(Verdict.infrastructure("aicrun", f"the job's files cannot be read: {describe(error)}"))

    def _discard(self) -> None:
        if self._upload:
            self._upload.discard()
        self._upload = None
