"""Which hosts each transport trusts, and how it reports a failure. The clients are real, and the server a stand-in."""

import shutil
import socket

import pytest

from tests.local.ssh_server import SshServer

SSH = shutil.which("ssh")
pytestmark = [
    pytest.mark.skipif(not SSH, reason="ssh is not installed"),
    # The server's thread for a jump raises EOFError when its client hangs up on the host before.
    pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning"),
]

ROUTES = {
    "one": "Host inner\n ProxyJump first\n",
    "listed": "Host inner\n ProxyJump %r@first:{port},ssh://ci@second\n",
    "nested": "Host inner\n ProxyJump second\nHost second\n ProxyJump first\n",
}


def public(key):
    return f"{key.get_name()} {key.get_base64()}"


@pytest.fixture
def server():
    started = SshServer()
    yield started
    started.close()


@pytest.fixture(params=["openssh", "paramiko"])
def over_ssh(request, server, sh, monkeypatch, tmp_path):
    """Run a line with this configuration. All three hosts are the one server, but each needs an entry of its own."""
    (tmp_path / "bin/ssh").symlink_to(SSH)
    server.user_key.write_private_key_file(tmp_path / "id")
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AICRUN_TRANSPORT", request.param)
    monkeypatch.setenv("AICRUN_REMOTE_COMMAND", "aicrun")
    monkeypatch.setenv("AICRUN_SSH_CONFIG", "my 100% config")

    def run(line, config, known=""):
        names = "".join(f"Host {name}\n HostKeyAlias {name}\n" for name in ("inner", "first", "second"))
        common = f"Host *\n HostName 127.0.0.1\n Port {server.port}\n User ci\n IdentityFile {tmp_path}/id\n"
        no_files = " UserKnownHostsFile /dev/null\n GlobalKnownHostsFile /dev/null\n"
        (tmp_path / "my 100% config").write_text(config.format(port=server.port) + names + common + no_files)
        monkeypatch.setenv("AICRUN_SSH_KNOWN_HOSTS", known and f"{known} {public(server.host_key)}")
        return sh(line)

    return run


@pytest.mark.parametrize("route", ROUTES)
def test_jump_hosts_are_known_from_the_variable_and_from_the_global_file(over_ssh, server, tmp_path, route):
    (tmp_path / "global").write_text(f"second {public(server.host_key)}\n")
    config = f"GlobalKnownHostsFile {tmp_path}/global\n{ROUTES[route]}"
    done = over_ssh("aicrun status --host inner", config, known="inner,first")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("route", "known"), [("one", "inner"), ("listed", "inner,second"), ("nested", "inner,first")])
def test_an_unknown_jump_host_is_refused_whatever_the_configuration_says(over_ssh, route, known):
    done = over_ssh("aicrun status --host inner", f"StrictHostKeyChecking no\n{ROUTES[route]}", known)
    assert done.returncode == 1 and "Host key verification failed" in done.stderr, done.stderr


def test_jump_hosts_in_a_circle_are_refused(over_ssh):
    config = ROUTES["nested"] + "Host first\n ProxyJump second\n"
    assert "Does it loop?" in over_ssh("aicrun status --host inner", config, known="inner,first,second").stderr


@pytest.mark.parametrize(
    ("config", "known", "code", "words"),
    [
        ("StrictHostKeyChecking no", "", 125, "Host key verification failed"),
        ("UserKnownHostsFile wrong_key", "", 125, "Host key"),
        ("User root", "inner", 125, "Permission denied|Authentication failed"),
        ("Port CLOSED", "inner", 75, "Connection refused"),
        ("Nonsense yes", "inner", 125, "Bad configuration option"),
    ],
)
def test_sshs_own_error_is_shown(over_ssh, server, tmp_path, config, known, code, words):
    (tmp_path / "wrong_key").write_text(f"inner {public(server.user_key)}\n")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        config = config.replace("CLOSED", str(closed.getsockname()[1]))
        done = over_ssh("aicrun submit --host inner -- true", f"{config}\n", known)
    assert done.returncode == code and any(word in done.stderr for word in words.split("|")), done.stderr
