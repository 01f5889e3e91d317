"""What a worktree takes over from the folder or repository that it is made from: name, privacy and parts."""

import fnmatch
import os
import re
import stat
from pathlib import Path
from typing import NamedTuple

from aicrun import secrets, text, trace

_LONGEST_NAME = 100
_OVER_SSH = r"(git\+)?ssh://|[^/]+:(?!//)"


class Source(NamedTuple):
    """The name and the privacy of a worktree's source."""

    name: str = "src"
    is_closed: bool = False  # others may not enter the folder itself
    is_shielded: bool = False  # they cannot get to it: a folder above it is closed, or the server wants credentials
    prefix: str = ""  # of a folder that is sent as part of its repository, after which `name` is chosen


class Options(NamedTuple):
    """What a worktree holds besides the files of its ref or folder."""

    skipped: tuple[str, ...] = ()  # patterns for the paths of the submodules that are left out
    lfs: bool = True  # whether a pointer in place of an LFS file is an error
    git: bool = True  # whether .git is sent

    def skips(self, submodule: str) -> bool:
        paths = map(os.path.normpath, self.skipped)
        return any(submodule == path or fnmatch.fnmatchcase(submodule, path) for path in paths)


def of_folder(folder: str) -> Source:
    real = Path(os.path.realpath(folder))
    name = name_for(os.path.basename(os.path.abspath(folder)))
    return Source(name, _is_closed(real), any(map(_is_closed, real.parents)))


def of_repository(repo: str) -> Source:
    """Describe a repository that is given as git takes it: a path, a URL, or HOST:PATH."""
    path = repo.removeprefix("file://")
    if os.path.exists(path):
        inner = os.path.join(path, ".git")
        found = of_folder(path)
        is_closed = found.is_closed or (os.path.isdir(inner) and _is_closed(Path(inner)))
        return found._replace(name=_repository_name(os.path.abspath(path)), is_closed=is_closed)
    url = secrets.without_credentials(repo)
    return Source(_repository_name(url), is_shielded=url != repo or bool(re.match(_OVER_SSH, repo)))


def name_for(given: str) -> str:
    """Return a name that is safe in a bind mount, in PATH, and as a compose project.

    Other characters are dropped, as compose drops them, so the project has the name that it has in the source.
    The name never begins with a dot, which keeps it apart from aicrun's own files beside the checkout.
    """
    return re.sub(r"[^A-Za-z0-9._-]", "", given)[:_LONGEST_NAME].strip("._-") or f"src-{text.digest(given)}"


def _repository_name(url: str) -> str:
    """Return the name that `git clone` would give the folder."""
    return name_for(re.split("[/:]", re.sub(r"/*\.git/*$|/+$", "", url))[-1])


def _is_closed(folder: Path) -> bool:
    with trace.ignoring(OSError):
        return not folder.stat().st_mode & stat.S_IXOTH
    return True
