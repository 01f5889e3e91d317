"""What of a folder is mirrored, and who wins when a file has changed. Nothing here touches a file."""

import functools
import re
import stat
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from aicrun.errors import UsageError

DEFAULT_LIMIT = 1 << 30
TREE, TEMP = "tree", "temp"  # what is mirrored: the worktree, and a CI job's temporary folder
# A lock is for the processes of one side, and NFS keeps a removed file under such a name while it is open.
TRANSIENT = (r"-(?:^|/)\.(?:git/.*\.lock|nfs[0-9a-f]{16,})$",)
# In RUNNER_TEMP: aicrun's own files and the runner's, the token of actions/checkout, and the steps' scripts.
OF_RUNNER = (
    r"-^(?:\.?aicrun|apptainer-|_runner_file_commands|_github_|git-credentials-)",
    r"-^[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}[^/]*$",
)


class Rules(NamedTuple):
    """One mirrored folder, as both sides need to know it."""

    folder: str  # on the runner
    patterns: tuple[str, ...] = ()  # each a regular expression, after `-` if it leaves names out and else after `+`
    limit: int = DEFAULT_LIMIT  # for the new files of one step, in bytes; 0 is none

    def leaves_out(self, name: str, is_folder: bool) -> bool:
        """Return whether a name does not travel. As in a .gitignore, the last pattern that matches decides."""
        name += "/" * is_folder
        if not _any_of(self.patterns).search(name):
            return False
        return next(one[0] == "-" for one in reversed(self.patterns) if re.search(one[1:], name, re.DOTALL))


@functools.cache
def _any_of(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Return one expression for all, since most names match none."""
    return re.compile("|".join(re.sub(r"\(\?P<\w+>", "(?:", one[1:]) for one in patterns) or "(?!)", re.DOTALL)


def patterns(lines: Iterable[str]) -> tuple[str, ...]:
    """Translate the patterns of --no-sync, once, so that no step has to load the library."""
    import pathspec

    found = []
    for line in lines:
        try:
            parsed = list(pathspec.GitIgnoreSpec.from_lines([re.sub(r"^(!?)\./", r"\1/", line)]).patterns)
        except ValueError:
            parsed = []
        if not parsed or parsed[0].regex is None or ".." in line.split("/"):
            raise UsageError(f"--no-sync {line!r}: write a pattern as in a .gitignore, such as 'build/' or '*.ckpt'.")
        found.append(f"{'-' if parsed[0].include else '+'}{parsed[0].regex.pattern!s}")
    return tuple(found)


def pattern_for(name: str) -> str:
    """Return the pattern that leaves out just this name."""
    return f"-^{re.escape(name)}/?$"


class Version(NamedTuple):
    """A state of a file, link or folder. Its times are no part of that."""

    mode: int
    digest: str


def decide(agreed: Version | None, ours: Version | None, theirs: Version | None) -> Literal["take", "keep", "conflict"]:
    """Decide on a name that the other side has sent. None is a name that does not exist."""
    if ours in (agreed, theirs):
        return "take"
    if theirs == agreed:  # they have only touched it
        return "keep"
    if all(one is None or stat.S_ISDIR(one.mode) for one in (ours, theirs)):  # what a folder holds is decided apart
        return "take"
    return "conflict"


def may_stay(name: str) -> bool:
    """Return whether the size limit may hold back a new file. A repository with its refs but no objects is broken."""
    return not re.search(r"(^|/)\.git/(?!(.*/)?lfs/objects/)", name)


def over_limit(sizes: Mapping[str, int], limit: int, removed: Iterable[int] = ()) -> dict[str, int]:
    """Return the files that stay if the smallest go first, so that a checkpoint does not cost the reports.

    `removed` has the sizes of the files that are gone. Each may have been moved, so it lets a file of its size pass.
    Failing that, it makes room for as much.
    """
    gone, others = Counter(removed), []
    for name in sorted(sizes, key=lambda name: (sizes[name], name)):
        if gone[sizes[name]]:
            gone[sizes[name]] -= 1
        else:
            others.append(name)
    total, staying = -sum(gone.elements()), {}
    for name in others:
        total += sizes[name]
        if total > limit:
            staying[name] = sizes[name]
    return staying
