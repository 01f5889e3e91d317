"""Keeping git in a worktree away from every repository outside it."""

import os
from pathlib import Path

CEILING = "GIT_CEILING_DIRECTORIES"
# Git sets these for a hook, and they would aim it at the hook's repository.
_LOCATING = (
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_IMPLICIT_WORK_TREE",
    "GIT_COMMON_DIR",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_QUARANTINE_PATH",
    "GIT_GRAFT_FILE",
    "GIT_SHALLOW_FILE",
    "GIT_NAMESPACE",
    "GIT_PREFIX",
)


def environment() -> dict[str, str]:
    """Return this process's variables, less those that name a repository."""
    return {name: value for name, value in os.environ.items() if name not in _LOCATING}


def variables(tree: Path) -> dict[str, str | None]:
    """Return the changes that make git's search for a repository end below `tree`. None unsets."""
    ceilings = filter(None, (str(tree), os.environ.get(CEILING)))
    return {**dict.fromkeys(_LOCATING), CEILING: ":".join(ceilings)}


def block_search(tree: Path) -> None:
    """Stop a git that has lost those variables, as under `env -i`, with a link to a repository that is not there.

    That also stops commands which need no repository, such as `git apply`, so it is done only where one lies above.
    """
    if is_in_repository(tree):
        (tree / ".git").write_text("gitdir: .the-worktree-ends-here\n")


def is_in_repository(folder: Path) -> bool:
    real = Path(os.path.realpath(folder))
    return any(os.path.lexists(above / ".git") for above in (real, *real.parents))
