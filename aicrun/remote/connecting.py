"""Choosing a transport, and starting the agent through it."""

import os

from aicrun import programs, secrets, trace
from aicrun.errors import AicrunError
from aicrun.remote import ssh
from aicrun.remote.ssh import Channel
from aicrun.settings import Settings

# One pair of single quotes round plain characters: sh, csh and fish all read it alike.
_BOOT = "-I -c 'import sys;exec(eval(sys.stdin.buffer.readline()))'"

_ahead: dict[tuple[int, Settings], Channel] = {}  # by process, since a fork must not take its parent's


def connect(settings: Settings) -> Channel:
    """Start the agent on the head node, or the Python that will load it, and return the channel to that."""
    if begun := _ahead.pop((os.getpid(), settings), None):
        return begun
    installed = settings.remote_command
    command = f"{installed} _agent" if installed else f"{settings.remote_python} {_BOOT}"
    trace.event("connecting to", settings.host)
    if _is_openssh(settings):
        return ssh.OpenSsh(settings, command)
    from aicrun.remote.paramiko_ssh import Paramiko

    return Paramiko(settings, command)


def connect_ahead(settings: Settings) -> None:
    """Begin to connect, for the next `connect`. Only ssh can do so while this process does other work."""
    if _is_openssh(settings):
        with trace.ignoring(AicrunError):  # the next `connect` meets it again, and reports it
            _ahead[os.getpid(), settings] = connect(settings)


def _is_openssh(settings: Settings) -> bool:
    prefers_ssh = programs.find("ssh") and not secrets.variable(secrets.SSH_KEY)
    return settings.transport == "openssh" or (settings.transport == "auto" and bool(prefers_ssh))
