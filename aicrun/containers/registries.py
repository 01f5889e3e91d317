"""Registries' names, logins to them, and the files and the variable in which users keep those."""

import base64
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from aicrun import fs, messages, programs, secrets, trace
from aicrun.containers.engine import config_folder
from aicrun.errors import AicrunError, UsageError

HUB, _HUB_KEY = "docker.io", "https://index.docker.io/v1/"
_HELPER_TIMEOUT = 30


class Login(NamedTuple):
    """One login. The fields are named as in Docker's API."""

    username: str = ""
    password: str = ""
    identitytoken: str = ""

    @staticmethod
    def of_entry(entry: Mapping[str, str]) -> "Login":
        """Return the login in an entry of a client's `auths`."""
        user, _, password = base64.b64decode(entry.get("auth", "")).decode().partition(":")
        return Login(
            user or entry.get("username", ""), password or entry.get("password", ""), entry.get("identitytoken", "")
        )

    @property
    def entry(self) -> dict[str, str]:
        auth = base64.b64encode(f"{self.username}:{self.password}".encode()).decode()
        return {"auth": auth, **({"identitytoken": self.identitytoken} if self.identitytoken else {})}


Logins = dict[str, Login]  # by the registry's host


def host_of(address: str) -> str:
    """Return the one spelling of a registry, however `docker login` was given it."""
    host = address.rpartition("://")[2].partition("/")[0].lower()
    return HUB if host in ("index.docker.io", "registry-1.docker.io") else host


def registry_of(image: str) -> str:
    """Return the registry in an image's name."""
    host, slash, _ = image.partition("/")
    return host_of(host) if slash and (host == "localhost" or re.search("[.:]", host)) else HUB


def key_of(registry: str) -> str:
    """Return the name under which Docker keeps a registry's login."""
    return _HUB_KEY if registry == HUB else registry


def of_variable() -> Logins:
    """Return the logins in AICRUN_REGISTRY_LOGIN."""
    found = {}
    lines = filter(None, map(str.strip, (secrets.variable(secrets.REGISTRY_LOGIN) or "").splitlines()))
    for number, line in enumerate(lines, 1):
        if not (parts := re.fullmatch(r"([^:]+):(.+)@([^@\s]+)", line)):
            raise UsageError(f"line {number} of {secrets.REGISTRY_LOGIN} is not USER:PASSWORD@REGISTRY.")
        found[host_of(parts[3])] = Login(parts[1], parts[2])
    return found


def hide(logins: Logins) -> None:
    """Keep the logins out of this process's messages."""
    secrets.hide(value for login in logins.values() for value in (*login[1:], login.entry["auth"]))


def config_files(env: Mapping[str, str]) -> list[Path]:
    """Return the files in which Docker and podman keep logins. For podman, a later one wins."""
    runtime = f"{env['XDG_RUNTIME_DIR']}/containers" if env.get("XDG_RUNTIME_DIR") else f"/run/containers/{os.getuid()}"
    lasting = os.path.expanduser(f"{env.get('XDG_CONFIG_HOME') or '~/.config'}/containers/auth.json")
    paths = (f"{config_folder(env)}/config.json", lasting, env.get("REGISTRY_AUTH_FILE") or f"{runtime}/auth.json")
    return list(map(Path, paths))


def read_config(path: Path) -> dict[str, Any]:
    """Return a client's configuration. One that cannot be read counts as empty, as it does for the client."""
    with trace.ignoring(OSError):
        return parse_config(fs.read_unless_pipe(path))
    return parse_config(b"")


def parse_config(source: str | bytes) -> dict[str, Any]:
    """Return a client's configuration, in which `auths` and `credHelpers` are always there."""
    with trace.ignoring(ValueError, TypeError, AttributeError):
        config = json.loads(source)
        return {**config, **{part: dict(config.get(part) or {}) for part in ("auths", "credHelpers")}}
    return {"auths": {}, "credHelpers": {}}


def look_up(config: dict[str, Any], registry: str) -> Login | None:
    """Return the login that a client with this configuration would use."""
    helpers, entries = (
        {key: value for key, value in config[part].items() if host_of(key) == registry}
        for part in ("credHelpers", "auths")
    )
    if not (key := next(iter(helpers or entries), None)):
        return None
    try:
        helper = helpers.get(key, config.get("credsStore"))
        login = _ask_helper(helper, key) if helper else Login.of_entry(entries.get(key, {}))
    except (AicrunError, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        reason = str(error) if isinstance(error, AicrunError | OSError) else "it is not in Docker's form."
        messages.warn(f"the run goes without this machine's login to {registry}: {reason}")
        return None
    return login if login.password or login.identitytoken else None


def _ask_helper(helper: str, key: str) -> Login:
    program = f"docker-credential-{helper}"
    reply = programs.call([program, "get"], stdin=key.encode(), timeout=_HELPER_TIMEOUT)
    if reply.code and "credentials not found" not in reply.out:  # These words are part of the helpers' protocol.
        raise AicrunError(f"{program} has failed: {reply.complaint}")
    if reply.code:
        return Login()
    user, secret = (str(json.loads(reply.out)[field]) for field in ("Username", "Secret"))
    return Login(identitytoken=secret) if user == "<token>" else Login(user, secret)
