"""Which files --send takes from a folder."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from aicrun import programs
from aicrun.errors import UsageError
from aicrun.records import nfs
from aicrun.worktrees import isolation
from aicrun.worktrees.archive import Entry

_LISTING = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
_GIT_TIMEOUT = 600


def entries(folder: str) -> Iterator[Entry]:
    """Return what git does not ignore, each folder before its files."""
    top = Path(folder).resolve()
    return (Entry(name, f"{top}/{name}") for name in _with_folders(_names_in(top)))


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
