"""Outliving the login: with KillUserProcesses, systemd-logind ends all that a login started, however well detached."""

import os
import re

from aicrun import programs
from aicrun.errors import AicrunError
from aicrun.probe import Probe, user_name

_OWN_SCOPE = ("systemd-run", "--user", "--scope", "--quiet", "--collect", "--")


def in_login() -> bool:
    return bool(re.search(r"(?m)/session-[^/]+\.scope$", Probe().read_or("/proc/self/cgroup")))


def lingers() -> bool:
    """Else the user's own systemd stops at the last logout, and takes its scopes along."""
    return os.path.exists(f"/var/lib/systemd/linger/{user_name()}")


def has_own_scope() -> bool:
    """Whether the user's own systemd will take a process."""
    try:
        return programs.call([*_OWN_SCOPE, "true"], timeout=10).code == 0
    except AicrunError:
        return False


def way_out() -> list[str]:
    """What to put before a command so that it leaves this login, under the same pid. Empty if there is no way."""
    return list(_OWN_SCOPE) if in_login() and lingers() and has_own_scope() else []


def kills_at_logout() -> bool:
    """Asked of logind itself, since the default differs between distributions."""
    names = ("KillUserProcesses", "KillOnlyUsers", "KillExcludeUsers")
    try:
        reply = programs.call(["loginctl", "show-user", *(f"--property={name}" for name in names)], timeout=10)
    except AicrunError:
        return False
    said = {name: value.split() for name, _, value in (line.partition("=") for line in reply.out.splitlines())}
    kills, only, spared = (said.get(name, []) for name in names)
    if user_name() in (spared or ["root"]):
        return False
    return user_name() in only if only else kills == ["yes"]
