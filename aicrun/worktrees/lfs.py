"""Git LFS: finding the pointers in a checkout, and replacing them with their files."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from aicrun import fs, programs, text, trace
from aicrun.errors import AicrunError, UsageError
from aicrun.worktrees import mirror
from aicrun.worktrees.git import Git

# With these settings a checkout leaves pointers, whether or not this host has git-lfs.
NO_FILTER = [*((f"filter.lfs.{name}", "") for name in ("process", "smudge", "clean")), ("filter.lfs.required", "false")]

_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\r?\n(?:ext-.*\n)*oid sha256:([0-9a-f]{64})")
_LARGEST_POINTER = 1024
_WITHOUT = "If the job needs none of these files, pass --no-lfs."


def pointers(git: Git, folder: Path) -> dict[str, str]:
    """Return the LFS files below a folder that hold only a pointer, each with its object's id."""
    found = {}
    for name in filter(None, git.run(folder, "ls-files", "-z", "--", ":(attr:filter=lfs)").split("\0")):
        with trace.ignoring(OSError):  # it is deleted, a link, or too large for a pointer
            if pointer := _POINTER.match(fs.read(folder / name, _LARGEST_POINTER, flags=os.O_NOFOLLOW)):
                found[name] = pointer[1].decode()
    return found


def refusal(names: Collection[str], *cause: str, kind: type[AicrunError] = UsageError) -> AicrunError:
    """Return the error for a worktree in which these files would be pointers."""
    more = f" and {text.count(len(names) - 1, 'other file')}" if len(names) > 1 else ""
    return kind(f"{min(names)}{more} would be only a Git LFS pointer.", *cause, _WITHOUT)


def pull(git: Git, tree: Path, cache: Path) -> None:
    """Replace the pointers in a fresh checkout. `cache` is a repository that shares its LFS objects with it."""
    wanted = pointers(git, tree)
    if not wanted:
        return
    if programs.find("git-lfs", f"{os.environ.get('PATH', os.defpath)}:{git.run(tree, '--exec-path')}") is None:
        raise refusal(wanted, f"git-lfs is not on PATH on {os.uname().nodename}. Install it there.")
    objects = [f"lfs/objects/{oid[:2]}/{oid[2:4]}/{oid}" for oid in wanted.values()]
    git = git.with_config([("core.hooksPath", str(tree / ".git/hooks"))])  # git-lfs writes its hooks there
    with trace.ignoring(OSError):  # the server has them too
        mirror.link(cache, tree / ".git", objects)
    try:
        git.run(tree, "lfs", "install", "--local")
        git.run(tree, "lfs", "pull")
    except AicrunError as error:
        raise refusal(pointers(git, tree) or wanted, *error.args, kind=type(error)) from None
    if left := pointers(git, tree):
        raise refusal(left, "git lfs pull has passed it over. Look for lfs.fetchexclude or lfs.fetchinclude.")
    with trace.ignoring(OSError):  # the next run fetches them again
        mirror.link(tree / ".git", cache, objects)
    _date_index_later(git, tree / ".git/index")


def _date_index_later(git: Git, index: Path) -> None:
    """Make the index a second younger than the files, or git would check each with git-lfs, which a node may lack."""
    written = int(index.stat().st_mtime)
    while int(index.stat().st_mtime) == written:
        git.pause(0.05)
        os.utime(index)
