"""--send: which files travel. Those are the files that git does not ignore, and each repository's `.git`."""

import bisect
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from aicrun import messages, programs, trace
from aicrun.errors import UsageError
from aicrun.worktrees import isolation, lfs, source
from aicrun.worktrees.archive import Entry
from aicrun.worktrees.git import Git
from aicrun.worktrees.repository import Repository
from aicrun.worktrees.source import Options, Source

_LISTING = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
_git = Git()


def source_of(folder: str, options: Options) -> Source:
    """Describe the folder. If it is a part of a repository, the worktree is that repository with only this part."""
    found, (top, prefix) = source.of_folder(folder), _place(folder, options)
    return found._replace(name=source.name_for(top.name), prefix=prefix) if prefix else found


def entries(folder: str, options: Options) -> Iterator[Entry]:
    """Yield what to send, each folder before its files."""
    top, prefix = _place(folder, options)
    for name in (*reversed(Path(prefix).parents), Path(prefix)):
        yield Entry(str(name), str(top / name))
    repository = Repository(top, ".") if prefix else None
    yield from _below(top / prefix, prefix and f"{prefix}/", repository, options)
    if repository:
        _refuse_pointers(top / prefix, f"{prefix}/", options)
        yield from repository.entries(prefix)


def check_for_sync(folder: str, *, is_remote: bool) -> None:
    """Refuse a folder whose `.git` would be broken in a mirror on another machine. Warn if it has none of its own."""
    top, prefix = _place(folder, Options())
    without = "If the job needs no git, pass --no-sync /.git."
    if prefix:
        messages.warn(f"git will not work in the job: {folder} is only a part of the repository {top}.", without)
    elif is_remote and programs.find("git") and _is_repository(top):
        needed = (path.resolve() for path in (_git.path(top, "HEAD"), *_git.object_folders(top)))
        # Git notes the paths of alternates and linked worktrees in full, so they break even within the folder.
        if away := [path for path in needed if not path.is_relative_to(top / ".git")]:
            raise UsageError(
                f"--sync {folder}: git would not work in the job, since this repository needs {away[0]}.",
                "Mirror a clone that stands alone, as from `git clone --dissociate`, or use --send.",
                without,
            )


def _is_repository(folder: Path) -> bool:
    return os.path.lexists(folder / ".git") and _git.ask(folder, "rev-parse", "--show-toplevel") == str(folder)


def _place(folder: str, options: Options) -> tuple[Path, str]:
    """Return the top of what is sent, and the folder's path below that.

    A repository that tracks nothing in the folder, such as one of dotfiles in the home directory, is none of its own.
    """
    if not os.path.isdir(folder):
        raise UsageError(f"--send {folder}: there is no such directory.")
    real = Path(folder).resolve()
    prefix = options.git and programs.find("git") and _git.ask(real, "rev-parse", "--show-prefix").removesuffix("/")
    if prefix and _git.ask(real, "ls-files", "-z") not in ("", "./\0"):  # the latter is an absent submodule
        return real.parents[prefix.count("/")], prefix
    return real, ""


def _below(folder: Path, start: str, parent: Repository | None, options: Options) -> Iterator[Entry]:
    """Yield what a folder holds, under names that begin with `start`. Git lists a nested repository as one name."""
    names = _listed(folder)
    is_repository = _is_repository(folder)
    own = Repository(folder, start or ".", parent) if is_repository and options.git else None
    if is_repository:
        _refuse_pointers(folder, start, options)
    kinds, sent = _kinds_below(folder), {""}
    for name in names:
        above, _, last = name.rpartition("/")
        if last not in kinds(above):  # it is deleted, or lies behind a link
            continue
        if above not in sent:
            missing = [one for one in map(str, reversed(Path(name).parents[:-1])) if one not in sent]
            yield from (Entry(start + one, f"{folder}/{one}") for one in missing)
            sent.update(missing)
        yield Entry(start + name, f"{folder}/{name}")
        if kinds(above)[last]:
            sent.add(name)
            if not (_has_below(names, name) or (options.skips(start + name) and _is_submodule(folder, name))):
                yield from _below(folder / name, f"{start}{name}/", own or parent, options)
    yield from own.entries() if own else ()


def _has_below(names: list[str], folder: str) -> bool:
    """Return whether git has listed a folder's files too, as it does where a folder has replaced a tracked file."""
    at = bisect.bisect(names, f"{folder}/")
    return at < len(names) and names[at].startswith(f"{folder}/")


def _is_submodule(top: Path, name: str) -> bool:
    return os.path.lexists(top / name / ".git") and bool(_git.ask(top, "--literal-pathspecs", "ls-files", "--", name))


def _kinds_below(top: Path) -> Callable[[str], dict[str, bool]]:
    """Return a function that lists a folder below `top`, and says which names are folders. It follows no link."""

    @functools.cache
    def kinds(folder: str) -> dict[str, bool]:
        above, _, last = folder.rpartition("/")
        if not folder or kinds(above).get(last):
            with trace.ignoring(FileNotFoundError), os.scandir(top / folder) as listing:
                return {entry.name: entry.is_dir(follow_symlinks=False) for entry in listing}
        return {}

    return kinds


def _refuse_pointers(folder: Path, start: str, options: Options) -> None:
    if names := options.lfs and lfs.pointers(_git, folder):
        cause = f"It is one in {folder} already. Run `git lfs pull` there, or give actions/checkout `lfs: true`."
        raise lfs.refusal([start + name for name in names], cause)


def _listed(top: Path) -> list[str]:
    """Return the names that git does not ignore in a folder, which need not be a repository."""
    if programs.find("git") is None:
        if (top / ".gitignore").exists() or isolation.is_in_repository(top):
            raise UsageError(f"--send needs git to tell which files in {top} are ignored, and git is not on PATH.")
        return sorted(os.listdir(top))
    inside = _git.call(top, "rev-parse", "--show-prefix")
    if inside.code and "not a git repository" not in inside.err:
        raise UsageError(f"--send: git cannot list the files in {top}.", inside.complaint)
    # A folder that its repository ignores as a whole, such as build/, is sent because it was asked for.
    if inside.code == 0 and _git.call(top, "check-ignore", "--quiet", ".").code:
        names = _names(_git.call(top, *_LISTING))
        if names != ["."]:  # that is a submodule which was never checked out
            return names
    with tempfile.TemporaryDirectory() as empty:
        _git.run(Path(empty), "init", "--quiet", "--bare")
        return _names(_git.call(top, f"--git-dir={empty}", "--work-tree=.", *_LISTING))


def _names(reply: programs.Reply) -> list[str]:
    """Parse git's listing. Git only warns of a folder or a .gitignore that it cannot read, so a warning is an error."""
    if reply.code or reply.err.strip():
        raise UsageError(
            "--send: git cannot list all the files.", reply.complaint, "Make them readable, or have git ignore them."
        )
    return sorted({name.rstrip("/") for name in reply.out.split("\0") if name})
