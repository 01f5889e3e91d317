"""The runner's side of --sync. It sends the folder with `alloc`, and then answers what each step asks."""

import contextlib
import os
import shutil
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
from aicrun.worktrees.sync.rules import TEMP, TREE, Rules
from aicrun.worktrees.sync.side import Side
from aicrun.worktrees.transfer import Note


def rules_for(folder: str, patterns: Sequence[str], limit: int | None, settings: Settings) -> Rules:
    """Check the flags of `alloc`, and return what they ask for."""
    if not os.path.isdir(folder):
        raise UsageError(f"--sync {folder}: there is no such directory.")
    given = (*(ruling.patterns(patterns) if patterns else ()), *_own_patterns(folder, settings))
    rules = Rules(os.path.abspath(folder), given, ruling.DEFAULT_LIMIT if limit is None else limit)
    if not rules.leaves_out(".git", is_folder=True):
        from aicrun.worktrees import listing  # every step loads this module

        listing.check_for_sync(folder, is_remote=bool(settings.host))
    return rules


def rules_for_temp(tree: Rules, settings: Settings) -> Rules | None:
    """Return the rules for the CI job's temporary folder, if it has one that lies apart from the tree."""
    temp = os.environ.get("RUNNER_TEMP", "")
    if not os.path.isdir(temp) or _name_within(temp, tree.folder) or _name_within(tree.folder, temp):
        return None
    return Rules(os.path.abspath(temp), (*ruling.OF_RUNNER, *_own_patterns(temp, settings)), tree.limit)


def _own_patterns(folder: str, settings: Settings) -> list[str]:
    """Return the patterns for what never travels, such as aicrun's own folders."""
    own = (addresses.notes_folder(), settings.path("state_dir"), settings.path("worktree_dir", "worktrees"))
    names = [name for path in own if (name := _name_within(folder, str(path)))]
    if "." in names:
        raise UsageError(f"--sync {folder}: aicrun keeps its own files there. Name another folder.")
    return [*ruling.TRANSIENT, *map(ruling.pattern_for, names)]


def _name_within(folder: str, path: str) -> str:
    name = os.path.relpath(os.path.realpath(path), os.path.realpath(folder))
    return "" if name.split("/")[0] == ".." else name


class Mirror:
    """The folders on this machine that an allocation mirrors."""

    def __init__(self, key: str) -> None:
        self._state, self._place = addresses.sync_folder(key), TREE
        self._arriving: BinaryIO | None = None
        self._failure: OSError | None = None  # to store it

    @staticmethod
    def of(key: str) -> "Mirror | None":
        """Return the mirror of an allocation, if that was made here with --sync."""
        return Mirror(key) if addresses.sync_folder(key).exists() else None

    @property
    def folder(self) -> str:
        """The folder of --sync."""
        return self._rules(TREE).folder

    def start(self, tree: Rules, temp: Rules | None, feed: Feed) -> None:
        """Send the whole tree to a new allocation. The temporary folder goes with the first step."""

        def write(writer: archive.Writer) -> Note:
            self._state.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            for place, rules in {TREE: tree, TEMP: temp}.items():
                if rules:
                    Side(rules.folder, self._state / place, rules).start()
                    files.write(self._state / place / "rules", rules)
            with self._side(TREE) as side:
                writer.add(".", f"{side.top}/.")
                return Note(self._pack(side, writer))

        transfer.send(feed, write, "--sync")

    def handlers(self) -> dict[str, Handler]:
        """Return the handlers for a step's archives."""
        return {"archive": self._begin, "block": self._add}

    def recover(self) -> None:
        """Finish or undo what a client that was killed has begun."""
        for place in (TREE, TEMP):
            with trace.ignoring(AicrunError, OSError), self._side(place) as side:  # the next step tries again
                side.recover()

    def forget(self) -> None:
        """Remove what is remembered for an allocation that is over, and leave no merge half done."""
        self.recover()
        with trace.ignoring(OSError):  # it goes with the other old notes
            shutil.rmtree(self._state)

    def _begin(self, data: bytes, feed: Feed) -> None:
        self._place, self._arriving, self._failure = data.decode(), None, None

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
        with self._arriving as stream, self._side(self._place) as side:
            stream.seek(0)
            asked = side.receive(stream)
            return Note(self._pack(side, writer) if asked.wants_changes else "", asked.receipt.id, side.receipt)

    def _rules(self, place: str) -> Rules:
        if (rules := files.read(self._state / place / "rules", Rules)) is None:
            raise UsageError(f"{self._state / place} is gone, so nobody knows what has changed.")
        return rules

    @contextlib.contextmanager
    def _side(self, place: str) -> Iterator[Side]:
        state, rules = self._state / place, self._rules(place)
        topic = f"sync {os.path.realpath(rules.folder)}"  # several allocations may mirror one folder
        with locks.acquire(topic, waiting.Wait(f"another step's use of {rules.folder}")):
            yield Side(rules.folder, state, rules, is_runner=True, tick=waiting.note_progress)

    @staticmethod
    def _pack(side: Side, writer: archive.Writer) -> str:
        changes = side.scan()
        token = side.pack(changes, writer)
        if lines := side.newly_unreadable(changes):
            messages.warn("--sync cannot read these, so the job lacks them:", *lines)
        return token
