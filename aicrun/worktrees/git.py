"""Checking out a commit through a cached mirror, without a lock.

Runs share a mirror safely because git's objects are write-once, each run fetches into refs of its
own, and nothing is ever pruned.
"""

import hashlib
import itertools
import os
import random
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from aicrun import programs, secrets, trace
from aicrun.errors import AicrunError, Refusal, Unreachable, UsageError
from aicrun.records.record import TOKEN_VARIABLE
from aicrun.waiting import Pause, Wait
from aicrun.worktrees import folders, isolation

MIRROR = "mirror"
_TIMEOUT = 4 * 3600  # for one git command
_MAX_PACKS = 200
_MAX_SUBMODULE_DEPTH = 10
_HASHES = {40: "sha1", 64: "sha256"}  # by the length of an object's name
_NETWORK = re.compile(
    r"Could not resolve|timed out|Connection (refused|reset|closed)|Failed to connect|early EOF|: 50[0-9]"
)
_NOT_THE_MIRROR = re.compile(r"couldn't find remote ref|has no commit|Authentication failed|from promisor remote")
_DAMAGE = re.compile(r"not a git repository|bad object|corrupt")
_CONTENTION = re.compile(r"shallow\.lock|shallow file has changed")
_TRIES = 8
_PARTIAL_SOURCE = "The source is a partial clone, and lacks files that it cannot fetch. Name a whole repository."
_SETTINGS = {
    "gc.auto": "0",
    "maintenance.auto": "false",
    "fetch.unpackLimit": "1",
    "advice.detachedHead": "false",
    # git runs only in repositories that we made or the user named, never in one that it comes upon inside a tree.
    "safe.bareRepository": "all",
}


def is_fragmented(mirror: Path) -> bool:
    """Return whether a mirror should be fetched anew. Each fetch adds a pack, and to repack would race with others."""
    return len(list(mirror.glob("git*/objects/pack/*.idx"))) > _MAX_PACKS


class Git:
    """One run's use of git. It waits through `pause`, so a cancel interrupts a fetch."""

    def __init__(self, mirrors: Path, scratch: Path, repo: str, token: str, pause: Pause) -> None:
        self.mirrors, self.scratch, self.token, self.pause = mirrors, scratch, token, pause
        self.url = os.path.abspath(repo) if os.path.exists(repo) else secrets.without_credentials(repo)
        settings = dict(_SETTINGS)
        if secret := re.search(secrets.IN_URL, repo):  # it reaches git by variable: not in arguments, not on disk
            site = repo[: repo.find("/", secret.end()) + 1] or repo
            settings[f"url.{site}.insteadOf"] = secrets.without_credentials(site)
        self.env = isolation.environment()
        first = int(self.env.get("GIT_CONFIG_COUNT") or 0)
        for at, (key, value) in enumerate(settings.items(), first):
            self.env |= {f"GIT_CONFIG_KEY_{at}": key, f"GIT_CONFIG_VALUE_{at}": value, "GIT_CONFIG_COUNT": str(at + 1)}
        self.env |= {"GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C", TOKEN_VARIABLE: token}
        # A damaged mirror is no repository, and git would go on to whichever one the state directory lies in.
        self.env[isolation.CEILING] = f"{os.path.realpath(mirrors)}:{os.path.realpath(scratch)}"
        self.env["GIT_DEFAULT_REF_FORMAT"] = "files"  # a run's refs are a folder, which it deletes without a lock

    def check_out(self, ref: str, target: Path, url: str = "", depth: int = 0) -> str:
        """Check a ref out in `target`, with its submodules, and return the commit."""
        url = url or self.url
        if ref.startswith(("-", "+", "^")) or re.search(r"[\s:*]", ref):
            raise UsageError(f"{ref!r} is not a branch, tag, ref or commit.")
        target.mkdir(parents=True, exist_ok=True)
        # That runs git inside the source, so it is not for a path that a project's .gitmodules names.
        if depth == 0 and (source := self._partial_clone(url)):
            commit = self._copy_partial_clone(source, url, ref or "HEAD", target)
        else:
            commit = self._fill(target, url, ref or "HEAD")
        self._run(target, "checkout", "--quiet", "--detach", commit)
        if (target / ".gitmodules").exists():
            self._submodules(target, depth + 1)
        return commit

    def uncommitted(self) -> list[str]:
        """Return the edited and new files of the repository, if it is a local one."""
        folder = Path(self.url.removeprefix("file://").removesuffix("/.git"))
        if not (folder.is_absolute() and os.path.exists(folder / ".git")):
            return []
        listing = ("status", "--porcelain", "-z", "--no-renames", "--untracked-files=normal")
        return [entry[3:] for entry in (self._try(folder, "--no-optional-locks", *listing) or "").split("\0") if entry]

    def _fill(self, target: Path, url: str, ref: str) -> str:
        """Make `target` a repository that holds the ref, and return the commit.

        A mirror is only a cache. If a purge, a crash or a killed git has damaged it, a new one takes its place.
        """
        folder = self._folder_for(url)
        try:
            return self._fill_from(folder, target, url, ref)
        except (UsageError, FileNotFoundError) as error:
            if _NOT_THE_MIRROR.search(str(error)) and not _DAMAGE.search(str(error)):
                raise
            trace.event("the mirror may be damaged:", error)
        folders.empty(target, sparing="")
        # It is made beside the checkout, so that it goes with the worktree if this fails too.
        new = self.scratch / f"mirror-{os.urandom(4).hex()}"
        _make_mirror_folder(new)
        commit = self._fill_from(new, target, url, ref)
        with trace.ignoring(OSError, Refusal):  # the checkout is made, and the next run tries again
            _replace(folder, new)
        return commit

    def _folder_for(self, url: str) -> Path:
        """Return the folder of a URL's mirror. One with files but no marker may not be ours, and is passed over."""
        name = hashlib.sha256(os.fsencode(url)).hexdigest()[:24]
        for number in itertools.count(1):
            folder = self.mirrors / (name if number == 1 else f"{name}.{number}")
            with trace.ignoring(Refusal):  # the name is taken by a folder that is not ours
                _make_mirror_folder(folder)
                os.utime(folder)  # in use, so cleanup leaves it
                return folder
        raise AssertionError

    def _fill_from(self, folder: Path, target: Path, url: str, ref: str) -> str:
        mirror, commit = self._fetch_into_mirror(folder, url, ref)
        self._init(target, url, commit)
        _link_packs(mirror, target / ".git")
        # checkout itself may pass over a file that it cannot read.
        self._run(target, "rev-list", "--quiet", commit)
        self._run(target, "rev-list", "--quiet", "--objects", "--max-count=1", commit)
        return commit

    def _init(self, target: Path, url: str, commit: str) -> None:
        self._run(target, "init", "--quiet", f"--object-format={_HASHES[len(commit)]}")
        self._run(target, "config", "--", "remote.origin.url", url)

    def _partial_clone(self, url: str) -> Path | None:
        """Return the repository's path if it is a local partial clone."""
        path = url.removeprefix("file://")
        source = Path(path if os.path.exists(path) else f"{path}.git")  # git tries that ending too
        if not source.is_absolute() or not any(os.path.exists(source / name) for name in (".git", "objects")):
            return None
        promises = r"^(remote\..*\.promisor|extensions\.partialclone)$"
        return source if self._try(source, "config", "--local", "--get-regexp", promises) else None

    def _copy_partial_clone(self, source: Path, url: str, ref: str, target: Path) -> str:
        """Give `target` what a partial clone has, and all files of the commit. Such a clone cannot serve a fetch."""
        commit = self._commit(source, ref)
        if commit is None:
            raise UsageError(f"{url} has no commit {ref}.")
        self._init(target, url, commit)
        self._run(target, "config", "remote.origin.promisor", "true")  # so git accepts that objects are missing
        # The source fetches what these commands need and it lacks, as it would for a checkout of its own.
        entries = [line.split() for line in self._run(source, "ls-tree", "-r", "--full-tree", commit).split("\n")]
        blobs = [entry[2] for entry in entries if entry[1:2] == ["blob"]]
        present = self._run(source, "rev-list", "--objects", "--missing=allow-any", commit, "--")
        pack = target / ".git/objects/pack" / f"pack-{commit}.pack"
        with tempfile.TemporaryFile() as wanted, open(pack, "wb") as packed:
            wanted.write(os.fsencode("\n".join([present, *blobs, ""])))
            wanted.seek(0)
            self._run(source, "pack-objects", "--quiet", "--stdout", stdin=wanted.fileno(), stdout=packed.fileno())
        self._run(target, "index-pack", os.path.abspath(pack))
        pack.with_suffix(".promisor").touch()
        shallow = source / self._run(source, "rev-parse", "--git-path", "shallow")
        with trace.ignoring(FileNotFoundError):  # it is not shallow
            shutil.copyfile(shallow, target / ".git/shallow")
        return commit

    def _submodules(self, tree: Path, depth: int) -> None:
        if depth > _MAX_SUBMODULE_DEPTH:
            raise UsageError(f"submodules nest deeper than {_MAX_SUBMODULE_DEPTH} levels at {tree}.")
        if not self.url.startswith(("/", "file://")):
            self.env["GIT_PROTOCOL_FROM_USER"] = "0"  # as in git: a remote project may not pull in local files
        self._run(tree, "submodule", "--quiet", "init")
        paths = self._try(tree, "config", "-z", "--file=.gitmodules", "--get-regexp", r"^submodule\..*\.path$") or ""
        for key, _, path in (entry.partition("\n") for entry in paths.split("\0") if entry):
            entry = self._run(tree, "--literal-pathspecs", "ls-tree", "HEAD", "--", path).split()
            url = self._try(tree, "config", "--get", key.removesuffix("path") + "url")
            skipped = self._try(tree, "config", "--get", key.removesuffix("path") + "update") == "none"
            if entry[1:2] == ["commit"] and url and not skipped:
                self.check_out(entry[2], tree / path, url, depth)

    def _fetch_into_mirror(self, folder: Path, url: str, ref: str) -> tuple[Path, str]:
        """Fetch the ref, and return the mirror and the commit.

        A mirror must use its server's hash. To ask for that costs a connection, so we ask only after a failure.
        """
        mirror = max(folder.glob("git*"), default=None) or self._ensure_mirror(folder / "git", "sha1")
        try:
            return mirror, self._fetch(mirror, url, ref)
        except UsageError:
            listed = self._try(mirror, "ls-remote", "--", url) or ""
            theirs = _HASHES.get(len(listed.partition("\t")[0]))
            if theirs is None or theirs == self._run(mirror, "rev-parse", "--show-object-format"):
                raise
        mirror = self._ensure_mirror(folder / f"git-{theirs}", theirs)
        return mirror, self._fetch(mirror, url, ref)

    def _ensure_mirror(self, mirror: Path, hash_name: str) -> Path:
        if not mirror.exists():
            draft = mirror.with_name(f".{self.token}")
            self._run(mirror.parent, "init", "--quiet", "--bare", f"--object-format={hash_name}", draft.name)
            try:
                draft.rename(mirror)
            except OSError:  # another run was quicker
                shutil.rmtree(draft)
        return mirror

    def _fetch(self, mirror: Path, url: str, ref: str) -> str:
        # A ref under kept/ says that a commit is whole, and tells the server what we have.
        if re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", ref) and (commit := self._commit(mirror, f"refs/kept/{ref}")):
            return commit
        ours = f"refs/runs/{self.token}"
        fetch = ("fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "--update-shallow", "--", url)
        try:
            try:
                self._run_with_retries(mirror, *fetch, f"+{ref}:{ours}/wanted")
                commit = self._commit(mirror, f"{ours}/wanted")
            except UsageError:
                if not re.fullmatch("[0-9a-f]{4,64}", ref):
                    raise
                # An abbreviated commit, or a server that hands out only what its refs point at.
                everything = (f"+refs/{kind}/*:{ours}/{kind}/*" for kind in ("heads", "tags", "pull"))
                self._run_with_retries(mirror, *fetch, *everything)
                commit = self._commit(mirror, ref)
            if commit is None:
                raise UsageError(f"{url} has no commit {ref}.")
            self._try(mirror, "update-ref", f"refs/kept/{commit}", commit)
            return commit
        finally:
            shutil.rmtree(mirror / ours, ignore_errors=True)

    def _run_with_retries(self, mirror: Path, *fetch: str) -> None:
        """Run a fetch, and again if other runs that fetch from a shallow source have locked the file `shallow`."""
        for _ in range(_TRIES):
            try:
                self._run(mirror, *fetch)
                return
            except UsageError as error:
                if not _CONTENTION.search(str(error)):
                    raise
            self.pause(random.uniform(0.05, 0.3))
        self._run(mirror, *fetch)

    def _commit(self, mirror: Path, name: str) -> str | None:
        return self._try(mirror, "rev-parse", "--quiet", "--verify", f"{name}^{{commit}}")

    def _try(self, folder: Path, *arguments: str) -> str | None:
        """Return git's output, or None if it fails for another reason than the network."""
        with trace.ignoring(UsageError):
            return self._run(folder, *arguments)
        return None

    def _run(
        self, folder: Path, *arguments: str, stdin: int = subprocess.DEVNULL, stdout: int = subprocess.PIPE
    ) -> str:
        trace.event("git", *arguments)
        try:
            git = programs.start(
                ["git", *arguments],
                cwd=folder,
                env=self.env,
                stdin=stdin,
                stdout=stdout,
                stderr=subprocess.PIPE,
            )
        except FileNotFoundError:
            raise AicrunError("--repo needs git, which is not on PATH.") from None
        reply = programs.finish(git, Wait(f"git {arguments[0]}", _TIMEOUT), pause=lambda: self.pause(0))
        self.pause(0)
        if reply.code:
            complaint = secrets.without_credentials(reply.err.strip())
            kind = Unreachable if _NETWORK.search(complaint) else UsageError
            advice = _PARTIAL_SOURCE if "from promisor remote" in complaint else ""
            raise kind(f"git {arguments[0]} failed for {self.url}.", complaint, advice)
        return reply.out.rstrip("\n")


def _make_mirror_folder(folder: Path) -> None:
    """Make a mirror's folder, closed to others, since the repository may be private."""
    folders.make(folder, MIRROR)
    if folder.stat().st_uid != os.getuid():
        raise Refusal(f"{folder} is another user's.")
    folder.chmod(0o700)


def _replace(damaged: Path, new: Path) -> None:
    """Put a new mirror in a damaged one's place. A run that is using that one fails with it, and then does the same."""
    retired = damaged.with_name(f"{damaged.name}.retired-{os.urandom(4).hex()}")
    damaged.rename(retired)
    with trace.ignoring(OSError):  # on another file system, the next run fetches anew
        new.rename(damaged)
    folders.remove(retired, MIRROR)


def debris(mirror: Path) -> list[Path]:
    """Return what fetches that were cut short have left: half a pack, a run's refs, the draft of a repository."""
    patterns = ("git*/objects/pack/tmp_*", "git*/objects/tmp_*", "git*/refs/runs/*", ".[0-9a-f]*[0-9a-f]")
    return [path for pattern in patterns for path in mirror.glob(pattern)]


def _link_packs(mirror: Path, repository: Path) -> None:
    """Hard-link the mirror's packs into a repository. Unlike alternates, links still work inside a container."""
    with trace.ignoring(FileNotFoundError):  # it is not shallow
        shutil.copyfile(mirror / "shallow", repository / "shallow")
    for index in (mirror / "objects/pack").glob("pack-*.idx"):  # git writes a pack's index last
        for source in (index.with_suffix(".pack"), index):
            try:
                os.link(source, repository / "objects/pack" / source.name)
            except OSError:  # the worktree is on another file system
                shutil.copyfile(source, repository / "objects/pack" / source.name)
