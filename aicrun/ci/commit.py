"""The commit and the branch or tag that a CI run is for, which `--repo` means where there is no `--ref`."""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from aicrun import programs, trace
from aicrun.ci import runner
from aicrun.errors import AicrunError


def ref_and_commit(repo: str, ref: str) -> tuple[str, str]:
    """Return the ref to check out, and the commit that it stands for if the CI run has fixed that.

    The run's own commit is checked out under the name that it has in the run, as by actions/checkout.
    """
    commit = for_repository(repo)
    if not commit or ref not in ("", commit):
        return ref, ""
    name = _ref_of_ci_run() if re.fullmatch("[0-9a-f]{7,}", commit) else ""
    return (name, commit) if name else (commit, "")


def for_repository(repo: str) -> str:
    """Return the CI run's commit if `repo` is its repository, or a clone of that. Otherwise return ""."""
    commit, urls = _of_ci_run()
    if not (repo and commit):
        return ""
    path = repo.removeprefix("file://")
    if not os.path.isdir(path):
        return commit if _is_among(repo, urls) else ""
    workspace = runner.workspace()
    if workspace and Path(path).resolve().is_relative_to(os.path.realpath(workspace)):
        return ""  # the workflow has checked out or made what it means to test
    has_commit = re.fullmatch("[0-9a-f]{40,}", commit) and _ask_git(path, "cat-file", "-t", commit)
    return commit if has_commit or _is_among(_ask_git(path, "config", "--get", "remote.origin.url"), urls) else ""


def _of_ci_run() -> tuple[str, list[str]]:
    """Return the commit, and the addresses of its repository."""
    job, env = runner.detect(), os.environ
    if job is None:
        return "", []
    if job.marker == "GITHUB_RUN_ID":
        return env.get("GITHUB_SHA", ""), [f"{env.get('GITHUB_SERVER_URL') or 'https://github.com'}/{job.repository}"]
    if job.marker == runner.BUILDKITE_MARKER:
        commit = env.get("BUILDKITE_COMMIT", "")  # a build that was started by hand may have only its branch
        return env.get("BUILDKITE_BRANCH", "") if commit == "HEAD" else commit, [env.get("BUILDKITE_REPO", "")]
    hosts = filter(None, map(env.get, ("CI_SERVER_HOST", "CI_SERVER_SHELL_SSH_HOST")))
    urls = [env.get("CI_PROJECT_URL", ""), env.get("CI_REPOSITORY_URL", "")]
    return env.get("CI_COMMIT_SHA", ""), [*urls, *(f"{host}:{job.repository}" for host in hosts)]


def _ref_of_ci_run() -> str:
    """Return the full name of the run's branch, tag or pull request, or "" if it has none."""
    job, env = runner.detect(), os.environ
    if job and job.marker == "GITHUB_RUN_ID":
        ref = env.get("GITHUB_REF", "")  # after a pull request is merged, it is only the branch's short name
        return ref if ref.startswith("refs/") or not ref else f"refs/heads/{ref}"
    is_buildkite = job and job.marker == runner.BUILDKITE_MARKER
    tag, branch = (env.get(("BUILDKITE_" if is_buildkite else "CI_COMMIT_") + name, "") for name in ("TAG", "BRANCH"))
    if tag or not branch or env.get("BUILDKITE_PULL_REQUEST", "false") != "false":  # that branch may be a fork's
        return tag and f"refs/tags/{tag}"
    return f"refs/heads/{branch}"


def _is_among(given: str, urls: list[str]) -> bool:
    """Return whether `given` names the same repository as one of the URLs."""
    host, path = _parts(given)
    is_alias = bool(host) and "." not in host  # as from ~/.ssh/config, where it may stand for any host
    return any(known[1] == path and (known[0] == host or is_alias) for known in map(_parts, filter(None, urls)))


def _parts(url: str) -> tuple[str, str]:
    """Return the host and the path, without what differs between the spellings of one repository."""
    if "://" not in url:
        url = re.sub(r"^([^/:]+):", r"ssh://\1/", url)
    with trace.ignoring(ValueError):  # what is no URL matches only itself
        parts = urlsplit(url.lower())
        host = re.sub(r"^(www|ssh|altssh)\.", "", parts.hostname or "")
        return host, parts.path.rstrip("/").removesuffix(".git").strip("/")
    return "", url


def _ask_git(repository: str, *arguments: str) -> str:
    """Return git's output, or "" if it cannot say. The repository is named outright, so git looks at no other."""
    inner = os.path.join(repository, ".git")
    with trace.ignoring(AicrunError):
        reply = programs.call(["git", f"--git-dir={inner if os.path.exists(inner) else repository}", *arguments])
        return "" if reply.code else reply.out.strip()
    return ""
