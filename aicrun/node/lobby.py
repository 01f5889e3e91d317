"""Where clients wait while the gate's process starts.

Docker's client gives its first ping 2 s, and after that fails on --device. A busy node or a slow file server can make
the start take longer. So that ping is answered from here, and every other client is handed to the gate as it came.
"""

import os
import selectors
import socket
import threading
from collections.abc import Sequence

from aicrun import trace
from aicrun.containers.context import Gate
from aicrun.containers.gate import sockets
from aicrun.errors import AicrunError

_PING = b"HEAD /_ping "
_OUR_PING = _PING + b"HTTP/1.1\r\nHost: docker\r\nConnection: close\r\n\r\n"
MOST_PINGS = 64  # each holds a thread and two descriptors for as long as the engine is silent
_ROOM = 128  # any more stay in the backlog, which costs the watchdog no descriptors


class Lobby:
    """It is the watchdog's. Its clients stay if a gate dies as it starts, and the next one gets them."""

    def __init__(self, gates: Sequence[Gate], listeners: Sequence[int]) -> None:
        self._gates = gates
        self._doors = [socket.socket(fileno=os.dup(listener)) for listener in listeners]
        self._clients: dict[socket.socket, int] = {}  # each with the number of its gate
        self._heard: set[socket.socket] = set()  # those that only the gate will answer
        self._pings: list[threading.Thread] = []

    def await_client(self) -> None:
        while not self._clients:
            self._admit(_readable(self._doors))

    def serve_until_ready(self, line: socket.socket) -> None:
        """The gate speaks on `line` once it is ready, and accepts no client itself before we hang up."""
        while line not in (ready := _readable([line, *self._watched()])):
            for client in ready & self._clients.keys():
                self._hear(client)
            self._admit(ready)
        if line.recv(1):
            for client in list(self._clients):
                self._hand_over(client, line)

    def turn_away(self) -> None:
        for client in list(self._clients):
            self._part_with(client)

    def _watched(self) -> list[socket.socket]:
        doors = self._doors if len(self._clients) < _ROOM else []
        return [*doors, *(self._clients.keys() - self._heard)]

    def _admit(self, ready: set[socket.socket]) -> None:
        for number, door in enumerate(self._doors):
            if door in ready:
                with trace.ignoring(OSError):  # the gate of an earlier watchdog may have been quicker
                    self._clients[door.accept()[0]] = number

    def _hear(self, client: socket.socket) -> None:
        self._pings = [ping for ping in self._pings if ping.is_alive()]
        with trace.ignoring(OSError, RuntimeError):  # the job may be at its limit of threads
            if len(self._pings) < MOST_PINGS and client.recv(len(_PING), socket.MSG_PEEK) == _PING:
                gate = self._gates[self._clients[client]]
                ping = threading.Thread(target=_answer_ping, args=(client, gate), daemon=True)
                ping.start()
                self._pings.append(ping)
                del self._clients[client]
                return
        self._heard.add(client)

    def _hand_over(self, client: socket.socket, line: socket.socket) -> None:
        try:
            socket.send_fds(line, [bytes([self._clients[client]])], [client.fileno()])
        except ConnectionError:
            raise  # the gate has died, and the next one gets the client
        except OSError as error:
            trace.event(f"hanging up on a client that the gate cannot be given: {error}")
        self._part_with(client)

    def _part_with(self, client: socket.socket) -> None:
        del self._clients[client]
        self._heard.discard(client)
        client.close()


def _readable(links: Sequence[socket.socket]) -> set[socket.socket]:
    with selectors.PollSelector() as selector:
        for link in links:
            selector.register(link, selectors.EVENT_READ, link)
        return {key.data for key, _ in selector.select()}


def _answer_ping(client: socket.socket, gate: Gate) -> None:
    """Nothing here reads HTTP, so no byte of the client's may reach the engine."""
    with client, trace.ignoring(OSError, AicrunError), sockets.connect(gate.upstream) as engine:
        client.recv(1 << 16)
        engine.sendall(_OUR_PING)
        while answer := engine.recv(1 << 16):
            client.sendall(answer)
