"""--send: the `.git` that travels with a folder.

It is put together anew, so that it needs nothing outside the worktree, also if the source is a linked worktree or a
submodule, or has alternates. Hooks, reflogs and LFS objects stay behind, and so do the settings that belong to the
source's host. Credentials move from the config into the file that goes with the run.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from aicrun import secrets
from aicrun.worktrees import credentials
from aicrun.worktrees.archive import Entry
from aicrun.worktrees.git import Config, Git, config_file, object_files

# A copy of a file has its size and its time, but another inode. With these settings the index still fits it.
PORTABLE_INDEX = [("core.checkStat", "minimal"), ("core.trustCtime", "false")]

_COPIED = ("shallow", "info/exclude", "info/attributes", "info/sparse-checkout", "info/grafts", "logs/refs/stash")
_STAYS_BEHIND = re.compile(
    r"(credential|http|include|includeif|sendemail|maintenance)\..*|lfs\.storage|.*(token|pass|password|secret|apikey)"
    r"|core\.(bare|worktree|hookspath|fsmonitor|sshcommand|askpass|splitindex|untrackedcache|sharedrepository)"
    r"|core\.(ignorecase|precomposeunicode)|extensions\.(worktreeconfig|refstorage|relativeworktrees)"
)
_DECIDES_CONTENT = re.compile(r"core\.(autocrlf|eol)|filter\.lfs\..*")  # these travel from the user's config too


class Repository:
    """A repository that is sent. `name` is the folder of its files in the worktree."""

    def __init__(self, top: Path, name: str, parent: "Repository | None" = None) -> None:
        self._top, self._name, self._git = top, name, Git()
        self._source = Path(self._git.run(top, "rev-parse", "--absolute-git-dir"))
        self._config = _config_of(self._git, top)
        self._folder = self._plain_folder = os.path.normpath(f"{name}/.git")
        if parent and self._source.is_relative_to(parent._source / "modules"):
            self._folder = f"{parent._folder}/{self._source.relative_to(parent._source)}"
        origin = dict(self._config).get("remote.origin.url", "")
        self._given: credentials.Credentials = parent._given if parent else credentials.of_variable(origin)

    def entries(self, prefix: str = "") -> Iterator[Entry]:
        """Yield the files of `.git`. With a prefix, only the files of that subfolder are sent beside them."""
        yield Entry(self._folder, str(self._source))
        yield from (entry._replace(name=f"{self._folder}/{entry.name}") for entry in self._files(prefix))
        if self._folder != self._plain_folder:
            yield Entry(self._plain_folder, data=os.fsencode(f"gitdir: {os.path.relpath(self._folder, self._name)}\n"))

    def _files(self, prefix: str) -> Iterator[Entry]:
        """Yield the files by their names within `.git`. Objects come last, so they hold all that the rest names."""
        yield from self._settings()
        yield from self._refs()
        if (self._source / "index").exists():
            yield Entry("index", data=self._index(prefix))
        paths = self._git.run(self._top, "rev-parse", *(word for name in _COPIED for word in ("--git-path", name)))
        copied = {name: self._top / path for name, path in zip(_COPIED, paths.split("\n"), strict=True)}
        copied |= {path.name: path for path in self._source.glob("*_HEAD")}
        yield from (Entry(name, os.path.realpath(path)) for name, path in copied.items() if path.is_file())
        stores = [store.resolve() for store in self._git.object_folders(self._top)]
        yield from (
            Entry(name, str(self._source)) for name in ("objects/pack", "objects/info", "refs/heads", "refs/tags")
        )
        objects = {name: f"{store}/{name}" for store in stores for name in object_files(store)}
        yield from (Entry(f"objects/{name}", path) for name, path in objects.items())

    def _settings(self) -> Iterator[Entry]:
        logins = credentials.in_config(self._config) | self._given
        config = [
            (secrets.without_credentials(key), secrets.without_credentials(value))
            for key, value in self._config
            if not _STAYS_BEHIND.fullmatch(key)
        ]
        if self._folder != self._plain_folder:
            config.append(("core.worktree", os.path.relpath(self._name, self._folder)))
        yield Entry(
            "config", data=config_file([*config, *PORTABLE_INDEX, ("gc.auto", "0"), *credentials.helpers(logins)])
        )
        if logins:
            yield Entry(credentials.FILE, data=credentials.file_of(logins), mode=0o600)

    def _refs(self) -> Iterator[Entry]:
        listing = self._git.run(self._top, "for-each-ref", "--format=%(objectname) %(refname) %(symref)")
        rows = [line.split(" ") for line in listing.split("\n") if line]
        branch = self._git.ask(self._top, "symbolic-ref", "--quiet", "HEAD")
        files = {name: f"ref: {target}\n" for _, name, target in rows if target}
        files["HEAD"] = (f"ref: {branch}" if branch else self._git.run(self._top, "rev-parse", "HEAD")) + "\n"
        files["packed-refs"] = "".join(f"{value} {name}\n" for value, name, target in rows if not target)
        return (Entry(name, data=os.fsencode(content)) for name, content in files.items())

    def _index(self, prefix: str) -> bytes:
        """Return an index that is right for copies of the files. Those outside the prefix count as unchanged."""
        with tempfile.TemporaryDirectory() as scratch:
            index = shutil.copy2(self._source / "index", scratch)
            git = self._git.with_variables(GIT_INDEX_FILE=index)
            git = git.with_config((f"core.{name}", "false") for name in ("splitIndex", "untrackedCache", "fsmonitor"))
            git.run(self._top, "update-index", "-q", "--unmerged", "--refresh", "--no-split-index")
            # An edit may have left a file's size and time as they were, so the index must forget those.
            changes = git.run(self._top, "diff-files", "-z", "--diff-filter=M", "--ignore-submodules")
            if edited := re.findall(r":(\d+) \d+ (\w+) \w+ M\0([^\0]+)\0", changes):
                lines = "".join(
                    f"{mode} {blob}\t{name}\0" for mode, blob, name in edited if f" U\0{name}\0" not in changes
                )
                git.run(self._top, "update-index", "-z", "--index-info", stdin=lines)
            if prefix:
                staged = git.run(self._top, "ls-files", "-z", "--stage", "--", f":(exclude,literal){prefix}/")
                outside = "".join(re.findall(r"\d+ \w+ 0\t([^\0]+\0)", staged))
                git.run(self._top, "update-index", "-z", "--skip-worktree", "--stdin", stdin=outside)
            return Path(index).read_bytes()


def _config_of(git: Git, top: Path) -> Config:
    """Return a repository's own settings, with those of the files that it includes."""
    words = git.run(top, "config", "-z", "--list", "--show-scope").split("\0")
    settings = [(scope, *setting.partition("\n")) for scope, setting in zip(words[::2], words[1::2], strict=False)]
    return [
        (key, value if has_value else "true")
        for scope, key, has_value, value in settings
        if scope in ("local", "worktree") or _DECIDES_CONTENT.fullmatch(key)
    ]
