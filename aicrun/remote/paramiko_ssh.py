"""SSH through paramiko, for a runner without ssh or with its key in a variable."""

import contextlib
import io
import logging
import os
import re
import socket
import subprocess
from pathlib import Path
from typing import Any

import paramiko
from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

from aicrun import messages, programs, secrets, trace, waiting
from aicrun.errors import AicrunError, UsageError
from aicrun.remote import ssh
from aicrun.remote.protocol import Lost
from aicrun.settings import Settings

logging.getLogger("paramiko").addHandler(logging.NullHandler())  # else its thread prints tracebacks


class Paramiko:
    """A Channel within this process."""

    def __init__(self, settings: Settings, command: str) -> None:
        self._settings, self._timeout = settings, settings.ssh_timeout or None
        self._opened = contextlib.ExitStack()
        self._errors = b""
        try:
            self._channel = self._reach(settings.host).open_session(timeout=self._timeout)
            self._channel.settimeout(self._timeout)
            self._channel.exec_command(command)
        except BaseException as error:
            self._opened.close()
            if isinstance(error, paramiko.AuthenticationException | paramiko.BadHostKeyException):
                raise AicrunError(f"ssh to {settings.host} failed.", str(error)) from None
            if isinstance(error, OSError | EOFError | paramiko.SSHException):
                raise Lost(f"ssh to {settings.host} failed.", str(error)) from None
            raise

    def send(self, data: bytes) -> None:
        try:
            self._channel.sendall(data)
        except (EOFError, paramiko.SSHException) as error:
            raise ConnectionError(error) from None

    def receive(self, timeout: float) -> bytes | None:
        waiting.ready(self._channel.fileno(), timeout)
        while self._channel.recv_stderr_ready():
            self._errors = (self._errors + self._channel.recv_stderr(1 << 16))[-ssh.MAX_STDERR :]
        over = self._channel.eof_received or self._channel.closed
        if self._channel.recv_ready():
            return self._channel.recv(1 << 20)
        if over:
            self._channel.status_event.wait(1)
        return b"" if over else None

    def close(self) -> tuple[int | None, str]:
        code = self._channel.exit_status
        self._opened.close()
        return None if code < 0 else code, self._errors.decode(errors="replace").strip()

    def _reach(self, destination: str, through: paramiko.Transport | None = None, hops: int = 0) -> paramiko.Transport:
        """Connect to a destination by way of its jump hosts or proxy, and log in."""
        ssh.check_hops(hops)
        config = _configuration(destination, self._settings)
        address = config["hostname"], int(config.get("port", 22))
        if through is None and config.get("proxyjump", "none") != "none":
            for jump in config["proxyjump"].split(","):
                through = self._reach(jump, through, hops + 1)
        link: Any = None
        if through:
            link = through.open_channel("direct-tcpip", address, ("127.0.0.1", 0), timeout=self._timeout)
        elif config.get("proxycommand") not in (None, "none"):
            link = self._proxy(config["proxycommand"])
        else:
            link = socket.create_connection(address, self._timeout)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._opened.callback(link.close)

        return self._log_in(link, address, config)

    def _log_in(self, link: Any, address: tuple[str, int], config: dict[str, Any]) -> paramiko.Transport:
        """Verify the host at the other end of `link`, and authenticate to it."""
        client = self._opened.enter_context(paramiko.SSHClient())
        client.set_missing_host_key_policy(_RejectUnknown())
        _load_known_hosts(client, config)
        identities = [path for path in map(os.path.expanduser, config.get("identityfile", [])) if os.path.isfile(path)]
        name, port = (config["hostkeyalias"], 22) if config.get("hostkeyalias") else address
        try:
            client.connect(
                name,
                port,
                username=config.get("user"),
                pkey=_key_from_variable(),
                key_filename=identities,
                allow_agent=config.get("identitiesonly") != "yes" or not identities,
                sock=link,
                timeout=self._timeout,
                banner_timeout=self._timeout,
                auth_timeout=self._timeout,
            )
        except (paramiko.AuthenticationException, paramiko.BadHostKeyException):
            raise
        except paramiko.SSHException as error:
            # paramiko reads each key file as every kind of key, and reports its last mismatch in place of the refusal.
            if (transport := client.get_transport()) and transport.is_active() and transport.initial_kex_done:
                raise paramiko.AuthenticationException("Authentication failed: no key was accepted.") from error
            raise
        transport = client.get_transport()
        assert transport
        transport.set_keepalive(ssh.KEEPALIVE)
        return transport

    def _proxy(self, command: str) -> socket.socket:
        """Start a ProxyCommand, and return a socket to it.

        paramiko's own runs no shell, and spins once that has died.
        """
        ours, theirs = socket.socketpair()
        with theirs:
            fd = theirs.fileno()
            proxy = subprocess.Popen(f"exec {command}", shell=True, stdin=fd, stdout=fd, start_new_session=True)
        self._opened.callback(proxy.wait)
        self._opened.callback(proxy.kill)
        return ours


class _RejectUnknown(paramiko.MissingHostKeyPolicy):
    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        raise AicrunError(
            f"Host key verification failed: {hostname} offers an unknown key, {key.get_name()} {key.fingerprint}.",
            f"Once you have checked that, put it in ~/.ssh/known_hosts or {ssh.KNOWN_HOSTS_VARIABLE}.",
        )


def _configuration(destination: str, settings: Settings) -> dict[str, Any]:
    """Return ssh's options for a destination. Where there is an ssh it is asked: paramiko skips Include and Match."""
    user, host, port = ssh.split_destination(destination)
    if programs.find("ssh"):
        wanted = re.compile("(hostname|port|user|proxy|identit|hostkeyalias|(user|global)knownhostsfile)")
        source = "\n".join(line for line in ssh.resolve_configuration(settings, host) if wanted.match(line))
    else:
        path = Path(settings.ssh_config or "~/.ssh/config").expanduser()
        source = path.read_text() if settings.ssh_config or path.exists() else ""
        if re.search(r"(?im)^\s*include\b", source):
            messages.warn(f"{path} has Include lines, which are not followed without OpenSSH.")
    given = [f"{keyword} {value}" for keyword, value in (("User", user), ("Port", port)) if value]
    return dict(paramiko.SSHConfig.from_text("\n".join([*given, source])).lookup(host))


def _load_known_hosts(client: paramiko.SSHClient, config: dict[str, Any]) -> None:
    """Load the known host keys line by line: paramiko gives up on a file at its first @cert-authority or @revoked."""
    paths = config.get("userknownhostsfile", "~/.ssh/known_hosts").split()
    paths += config.get("globalknownhostsfile", "/etc/ssh/ssh_known_hosts").split()
    lines = os.environ.get(ssh.KNOWN_HOSTS_VARIABLE, "").splitlines()
    for path in paths:
        with trace.ignoring(OSError):  # as ssh does; its hosts are then unknown
            lines += Path(path).expanduser().read_text(errors="replace").splitlines()
    revoked = {word for line in lines if line.lstrip().startswith("@revoked") for word in line.split()[3:4]}
    for line in (" ".join(line.split()) for line in lines if line.strip()[:1] not in ("", "#", "@")):
        with trace.ignoring(InvalidHostKey, paramiko.SSHException, ValueError):  # ssh skips such a line too
            entry = HostKeyEntry.from_line(line)
            if entry and entry.key.get_base64() not in revoked:
                for name in entry.hostnames:
                    client.get_host_keys().add(name, entry.key.get_name(), entry.key)


def _key_from_variable() -> paramiko.PKey | None:
    source = (secrets.variable(secrets.SSH_KEY) or "").strip().replace("\r", "")
    if not source:
        return None
    for kind in (paramiko.Ed25519Key, paramiko.ECDSAKey, paramiko.RSAKey):
        with trace.ignoring(paramiko.SSHException, ValueError, IndexError):  # it may be of the next kind
            return kind.from_private_key(io.StringIO(source + "\n"))
    raise UsageError(f"{secrets.SSH_KEY} is not an Ed25519, ECDSA or RSA private key without a passphrase.")
