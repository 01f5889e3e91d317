"""The token of a run, for git in its worktree.

It lies in one file of each repository's `.git`, which a credential helper in the repository's config reads. So it
works wherever the checkout is mounted, and git hands it only to the server that it is for. The file is known by its
name, and is never kept or collected.
"""

import base64
import os
import re
import shlex
from pathlib import Path
from urllib.parse import unquote

from aicrun import fs, secrets, trace
from aicrun.worktrees import folders, git
from aicrun.worktrees.git import Config

FILE = ".aicrun-credentials"
Credentials = dict[str, tuple[str, str]]  # a user and a password, by server

_URL = re.compile(r"(https?://)(?:([^/@\s]*)@)?([^/@\s]+)")
_HEADER = r'(?im)^[ \t]*extraheader *= *"?authorization:.*\n?'
_TOKEN_USER = "x-access-token"


def server_of(url: str) -> str:
    """Return the scheme, host and port of an HTTP address, and "" for any other."""
    found = _URL.match(url)
    return found[1] + found[3] if found else ""


def in_urls(text: str) -> Credentials:
    """Return the credentials that the HTTP addresses in a text hold."""
    logins = {scheme + host: login.partition(":") for scheme, login, host in _URL.findall(text) if login}
    return {server: (unquote(user), unquote(password)) for server, (user, _, password) in logins.items()}


def in_config(config: Config) -> Credentials:
    """Return the credentials that a repository's config holds, in addresses or in a header as actions/checkout's."""
    found: Credentials = {}
    origin = dict(config).get("remote.origin.url", "")
    for key, value in config:
        found |= {} if key.endswith(".proxy") else in_urls(f"{key} {value}")
        header = re.fullmatch(r"(?i)authorization: *(basic|bearer) +(\S+)", value.strip())
        if header and (scope := re.fullmatch(r"http\.(.*?)\.?extraheader", key)):
            with trace.ignoring(ValueError):  # git's server would not take it either
                is_basic = header[1].lower() == "basic"
                login = os.fsdecode(base64.b64decode(header[2])) if is_basic else f"{_TOKEN_USER}:{header[2]}"
                user, _, password = login.partition(":")
                found[server_of(scope[1] or origin)] = user, password
    return {server: login for server, login in found.items() if server}


def of_variable(url: str) -> Credentials:
    """Return the token of AICRUN_REPO_TOKEN as the credentials for this repository's server."""
    token = (secrets.variable(secrets.REPO_TOKEN) or "").strip()
    return {server_of(url): (_TOKEN_USER, token)} if token and server_of(url) else {}


def file_of(credentials: Credentials) -> bytes:
    """Return the content of the file. `git config` prints each server's lines as a helper has to."""
    return git.config_file(
        [
            (f"credential.{server}.answer", line)
            for server, (user, password) in credentials.items()
            for line in (f"username={user}", f"password={password}")
        ]
    )


def helpers(credentials: Credentials, file: Path | None = None) -> Config:
    """Return the settings that make git read the file, by default the one in the repository that it runs in."""
    path = shlex.quote(str(file)) if file else f'"$(git rev-parse --git-common-dir)/{FILE}"'
    config = []
    for server, (_, password) in credentials.items():
        if password:  # an empty value turns off the user's own helpers, which would store it
            config.append((f"credential.{server}.helper", ""))
        read = f"git config --file={path} --get-all {shlex.quote(f'credential.{server}.answer')}"
        config.append((f"credential.{server}.helper", f'!f() {{ test "$1" != get || {read}; }}; f'))
    return config


def remove_from(tree: Path) -> None:
    """Remove the file from each repository in a tree, and from any copy that the job has made of one.

    Under --sync a repository's config has travelled as it was, so that loses its credentials too.
    """
    for entry in folders.walk(tree):
        if entry.name == FILE:
            _opened(entry.path).unlink(missing_ok=True)
        elif entry.name == "config" and "/.git/" in entry.path.removeprefix(str(tree)) and not entry.is_symlink():
            with trace.ignoring(OSError):  # it is a folder, or another user's
                config = os.fsdecode(fs.read_unless_pipe(Path(entry.path)))
                if (without := secrets.without_credentials(re.sub(_HEADER, "", config))) != config:
                    fs.publish(_opened(entry.path), os.fsencode(without))


def _opened(file: str) -> Path:
    """Make a file's folder writable, and return the file's path."""
    folder = Path(file).parent
    if not os.access(folder, os.W_OK):
        folder.chmod(folder.stat().st_mode | 0o700)
    return Path(file)
