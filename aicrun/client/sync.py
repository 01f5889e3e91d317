"""The runner's side of --sync. It sends the folder with `alloc`, and then answers what each step asks."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from aicrun import locks, messages, trace, waiting
from aicrun.client import addresses
from aicrun.client.viewer import Feed, Handler
from aicrun.errors import AicrunError, UsageError
from aicrun.records import files
from aicrun.settings import Settings
from aicrun.worktrees import archive, transfer
from aicrun.worktrees.sync import rules as ruling
from aicrun.worktrees.sync.rules import Rules
from aicrun.worktrees.sync.side import Side
from aicrun.worktrees.transfer import Note


def rules_for(folder: str, patterns: Sequence[str], limit: int | None, settings: Settings) -> Rules:
    """Check the flags of `alloc`, and return what they ask for. aicrun's own folders never travel."""
    if not os.path.isdir(folder):
        raise UsageError(f"--sync {folder}: there is no such directory.")
    own = (addresses.notes_folder(), settings.path("state_dir"), settings.path("worktree_dir", "worktrees"))
    names = [os.path.relpath(os.path.realpath(path), os.path.realpath(folder)) for path in own]
    if "." in names:
        raise UsageError(f"--sync {folder}: aicrun keeps its own files there. Name another folder.")
    left_out = [ruling.pattern_for(name) for name in names if name.split("/")[0] != ".."]
    given = ruling.patterns(patterns) if patterns else ()
    return Rules(os.path.abspath(folder), (*given, *left_out), ruling.DEFAULT_LIMIT if limit is None else limit)


class Mirror:
    """The folder on this machine that an allocation's worktree mirrors."""

    def __init__(self, key: str, rules: Rules) -> None:
        self._state, self._rules = addresses.sync_folder(key), rules
        self._arriving: BinaryIO | None = None
        self._failure: OSError | None = None  # to store it

    @staticmethod
    def of(key: str) -> "Mirror | None":
        """Return the mirror of an allocation, if that was made here with --sync."""
        rules = files.read(addresses.sync_folder(key) / "rules", Rules)
        return Mirror(key, rules) if rules else None

    def send_all(self, feed: Feed) -> None:
        """Send the whole folder to a new allocation."""

        def write(writer: archive.Writer) -> Note:
            with self._side() as side:
                side.start()
                files.write(self._state / "rules", self._rules)
                writer.add(".", f"{side.top}/.")
                return Note(self._pack(side, writer))

        transfer.send(feed, write, "--sync")

    def handlers(self) -> dict[str, Handler]:
        """Return the handlers for a step's archives."""
        return {"archive": self._begin, "block": self._add}

    def recover(self) -> None:
        """Finish or undo what a client that was killed has begun."""
        with trace.ignoring(AicrunError, OSError), self._side() as side:  # the next step tries again
            side.recover()

    def _begin(self, data: bytes, feed: Feed) -> None:
        self._arriving = self._failure = None

    def _add(self, block: bytes, feed: Feed) -> None:
        """Store a block, in a file that has no name and so is never left behind. Answer after the last."""
        try:
            self._arriving = self._arriving or tempfile.TemporaryFile(dir=self._state)  # noqa: SIM115
            if not self._failure:
                self._arriving.write(block)
        except OSError as error:
            self._failure = error
        if not block:
            transfer.send(feed, self._answer, "--sync, on the runner")

    def _answer(self, writer: archive.Writer) -> Note:
        if self._failure:
            raise self._failure
        assert self._arriving
        with self._arriving as stream, self._side() as side:
            stream.seek(0)
            asked = side.receive(stream)
            return Note(self._pack(side, writer) if asked.wants_changes else "", asked.receipt.id, side.receipt)

    @contextlib.contextmanager
    def _side(self) -> Iterator[Side]:
        top = self._rules.folder
        with locks.acquire(f"sync {self._state}", waiting.Wait(f"another step's use of {top}")):
            yield Side(top, self._state, self._rules, is_runner=True, tick=waiting.note_progress)

    @staticmethod
    def _pack(side: Side, writer: archive.Writer) -> str:
        changes = side.scan()
        token = side.pack(changes, writer)
        if lines := side.newly_unreadable(changes):
            messages.warn("--sync cannot read these, so the job lacks them:", *lines)
        return token
