"""The cache of a repository's objects, which runs share without a lock.

A mirror is a bare repository that git only reads. A run clones with it as a reference, and then adds what it has
fetched: first the objects, which never change, and then the refs, as one file. Objects are shared by hard links,
which unlike alternates still work in a container.
"""

import hashlib
import itertools
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from aicrun import fs, trace
from aicrun.errors import Refusal
from aicrun.worktrees import folders, git
from aicrun.worktrees.git import Git

MIRROR = "mirror"
_MAX_PACKS = 200
_ORIGIN = "refs/remotes/origin/"


class Mirror:
    """The mirror of one URL."""

    def __init__(self, mirrors: Path, url: str) -> None:
        self.folder = _folder_for(mirrors, url)
        self.repository = self.folder / "git"

    @property
    def is_filled(self) -> bool:
        return (self.repository / "HEAD").exists()

    def add(self, runner: Git, clone: Path) -> None:
        """Take over the objects and refs of a fresh clone. If that fails, the next run only fetches more."""
        if (clone / ".git/shallow").exists():  # git takes no shallow repository as a reference
            return
        refs = runner.run(clone, "for-each-ref", "--format=%(objectname) %(refname) %(symref)", _ORIGIN, "refs/tags/")
        rows = [line.split(" ") for line in refs.replace(f" {_ORIGIN}", " refs/heads/").split("\n") if line]
        hash_name = runner.run(clone, "rev-parse", "--show-object-format")
        config = [("core.repositoryformatversion", "1"), ("core.bare", "true"), ("extensions.objectformat", hash_name)]
        head = next((target for _, _, target in rows if target), "refs/heads/main")
        files = {
            "config": git.config_file(config),
            "packed-refs": os.fsencode("".join(f"{value} {name}\n" for value, name, target in rows if not target)),
            "HEAD": os.fsencode(f"ref: {head}\n"),  # Last, since it says that the mirror can be used.
        }
        with trace.ignoring(OSError):
            link_objects(clone / ".git/objects", self.repository / "objects")
            (self.repository / "refs").mkdir(exist_ok=True)
            for name, content in files.items():
                fs.publish(self.repository / name, content)

    def empty(self) -> None:
        """Start anew. A run that is using the old mirror fails with it, and then does without."""
        with trace.ignoring(OSError, Refusal):  # the next run tries again
            retired = self.folder.with_name(f"{self.folder.name}.retired-{os.urandom(4).hex()}")
            self.folder.rename(retired)
            _make_folder(self.folder)
            folders.remove(retired, MIRROR)


def is_fragmented(folder: Path) -> bool:
    """Return whether a mirror should be fetched anew. Each fetch adds a pack, and to repack would race with others."""
    return len(list(folder.glob("git*/objects/pack/*.idx"))) > _MAX_PACKS


def debris(folder: Path) -> list[Path]:
    """Return the halves of files that were being copied into a mirror when their run ended."""
    return list(folder.glob("git*/**/tmp_*"))


def link_objects(source: Path, target: Path) -> None:
    link(source, target, git.object_files(source))


def link(source: Path, target: Path, names: Iterable[str]) -> None:
    """Give `target` those of these files that only `source` has. Each is named after its content."""
    for name in names:
        old, new = source / name, target / name
        if new.exists() or not old.exists():
            continue
        new.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(old, new)
        except OSError:  # they are on different file systems
            os.replace(shutil.copy(old, new.with_name(f"tmp_{os.urandom(8).hex()}")), new)


def _folder_for(mirrors: Path, url: str) -> Path:
    """Return the folder of a URL's mirror. One with files but no marker may not be ours, and is passed over."""
    name = hashlib.sha256(os.fsencode(url)).hexdigest()[:24]
    for number in itertools.count(1):
        folder = mirrors / (name if number == 1 else f"{name}.{number}")
        with trace.ignoring(Refusal):  # the name is taken by a folder that is not ours
            _make_folder(folder)
            os.utime(folder)  # in use, so cleanup leaves it
            return folder
    raise AssertionError


def _make_folder(folder: Path) -> None:
    """Make a mirror's folder, closed to others, since the repository may be private."""
    folders.make(folder, MIRROR)
    if folder.stat().st_uid != os.getuid():
        raise Refusal(f"{folder} is another user's.")
    folder.chmod(0o700)
