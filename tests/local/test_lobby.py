"""The lobby on real sockets. The tests play its clients, the gate, and an engine that never answers."""

import contextlib
import errno
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from aicrun import waiting
from aicrun.containers.context import Gate
from aicrun.containers.engine import Engine
from aicrun.node.lobby import MOST_PINGS, Lobby
from tests.waiting import until

PING = b"HEAD /_ping HTTP/1.1\r\n\r\n"


class Start:
    """One start of a gate, during which the lobby serves."""

    def __init__(self, stack):
        self.stack = stack
        self.door, self.engine = (self._own(socket.create_server(name, family=socket.AF_UNIX)) for name in "de")
        self.lobby = Lobby([Gate("DOCKER_HOST", "d", "unix://e", Engine("docker", (), {}))], [self.door.fileno()])
        line, self.gate = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.serving = stack.enter_context(ThreadPoolExecutor()).submit(self._serve, line)
        self._own(self.gate)

    def _own(self, link):
        link.settimeout(60)
        return self.stack.enter_context(link)

    def _serve(self, line):
        with line:
            self.lobby.serve_until_ready(line)

    def admit(self, request=b""):
        client = self._own(socket.socket(socket.AF_UNIX))
        client.connect("d")
        client.sendall(request)
        until(lambda: self.serving.done() or not waiting.ready(self.door.fileno(), 0))
        return client

    def finish(self):
        """Returns the clients that the gate is given."""
        assert not self.serving.done(), self.serving.exception()
        self.gate.send(b"ready")
        clients = []
        while descriptors := socket.recv_fds(self.gate, 1, 1)[1]:
            clients.append(self._own(socket.socket(fileno=descriptors[0])))
        return clients


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    with contextlib.ExitStack() as stack:
        yield Start(stack)


def test_an_engine_that_hangs_holds_only_so_many_pings_and_the_gate_gets_the_rest(start):
    for _ in range(MOST_PINGS + 5):
        start.admit(PING)
    start.admit()
    assert [client.recv(100) for client in start.finish()[:-1]] == [PING] * 5


def test_a_ping_for_which_no_thread_can_be_had_goes_to_the_gate(start, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    start.admit(PING), start.admit()
    assert start.finish()[0].recv(100) == PING


def test_a_client_that_cannot_be_handed_over_is_not_left_waiting(start, monkeypatch):
    def refuse_once(*_):
        monkeypatch.setattr(socket, "send_fds", send_fds)
        raise OSError(errno.ETOOMANYREFS, os.strerror(errno.ETOOMANYREFS))

    send_fds = socket.send_fds
    monkeypatch.setattr(socket, "send_fds", refuse_once)
    unlucky, _ = start.admit(), start.admit(b"GET")
    assert [client.recv(100) for client in start.finish()] == [b"GET"] and unlucky.recv(1) == b""
