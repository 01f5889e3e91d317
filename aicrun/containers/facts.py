"""Facts that a job must remember on one node, from one of its commands to the next.

They lie in the state directory, since a batch script's execs have no record in common. Only this host uses its folder.
"""

import os
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from aicrun import text, trace
from aicrun.containers import labels
from aicrun.containers.context import Context
from aicrun.errors import Damaged
from aicrun.records import files
from aicrun.records.identity import this_host

COMPOSE_BY_NAME = "compose by name"  # the job calls it through the shims, which see to its builds


class _Author(NamedTuple):
    labels: dict[str, str]


class Facts:
    """A job's memos are removed by the first job that writes one after it has ended."""

    def __init__(self, context: Context) -> None:
        self._context = context
        home = context.settings.path("state_dir") / "memos" / this_host()
        self._jobs, self._volumes, self._lasting = home / "jobs", home / "volumes", home / "lasting"

    def add(self, topic: str, author: Mapping[str, str] | None = None) -> None:
        """Remember a topic. `author` has the labels of a detached command, whose scope may be a wider one."""
        author = labels.lasting(author or self._context.labels)
        folder = self._jobs / author[labels.SCOPE]
        if not folder.exists():
            self._remove_ended()
        _write(folder / "author.json", author)
        (folder / text.long_digest(topic)).touch()

    def has(self, topic: str) -> bool:
        return any((self._jobs / scope / text.long_digest(topic)).exists() for scope in self._context.scopes)

    def other_author(self, topic: str) -> dict[str, str] | None:
        """Return the labels of another live job of this user that remembers the topic."""
        folders = (folder for folder in self._of_others() if (folder / text.long_digest(topic)).exists())
        authors = filter(None, (_read(folder / "author.json") for folder in folders))
        return next((author for author in authors if not labels.has_ended(author, self._context.settings)), None)

    def add_lasting(self, about: str, topic: str = "") -> None:
        """Remember something about an image or volume for the user's later jobs."""
        os.makedirs(self._lasting / about, exist_ok=True)
        (self._lasting / about / text.long_checksum(topic)).touch()

    def has_lasting(self, about: str, topic: str = "") -> bool:
        return (self._lasting / about / text.long_checksum(topic)).exists()

    def keep_lasting(self, kind: str, existing: Collection[str]) -> None:
        """Forget what is known about things of this kind that are gone."""
        for name in set(files.names(self._lasting / kind)).difference(existing):
            shutil.rmtree(self._lasting / kind / name, ignore_errors=True)

    def add_volume(self, name: str) -> None:
        """Remember that this job has made an anonymous volume, which carries no label. That outlasts the job."""
        _write(self._volumes / name, labels.lasting(self._context.labels))

    def maker_of_volume(self, name: str) -> dict[str, str]:
        return _read(self._volumes / name)

    def keep_volumes(self, existing: Collection[str]) -> list[str]:
        """Forget the anonymous volumes that are gone, and return the others."""
        known = set(files.names(self._volumes))
        for name in known.difference(existing):
            (self._volumes / name).unlink(missing_ok=True)
        return sorted(known.intersection(existing))

    def _of_others(self) -> list[Path]:
        return [self._jobs / scope for scope in files.names(self._jobs) if scope not in self._context.scopes]

    def _remove_ended(self) -> None:
        for folder in self._of_others():
            if (author := _read(folder / "author.json")) and labels.has_ended(author, self._context.settings):
                shutil.rmtree(folder, ignore_errors=True)


def _write(path: Path, author: dict[str, str]) -> None:
    os.makedirs(path.parent, exist_ok=True)
    files.write(path, _Author(author))


def _read(path: Path) -> dict[str, str]:
    with trace.ignoring(Damaged):
        return (files.read(path, _Author) or _Author({})).labels
    return {}
