"""An exec's gates: exec opens their sockets and shows their notices, and its watchdog serves their clients."""

import json
import os
import socket
import threading
from typing import TYPE_CHECKING

from aicrun import fs, messages, trace, waiting
from aicrun.containers import engine as containers_engine
from aicrun.containers.context import Context, Gate
from aicrun.containers.engine import Engine
from aicrun.containers.gate import address, builders, sockets
from aicrun.errors import AicrunError, describe
from aicrun.records import files
from aicrun.records.record import Record
from aicrun.runs.environment import Changes

if TYPE_CHECKING:
    from aicrun.containers.gate.server import Server

_PING = b"HEAD /_ping "


class Gates:
    """The gates to an exec's engines. Their code is imported only once a client comes."""

    def __init__(self, record: Record, *, enabled: bool) -> None:
        self.record = record
        self.opened: tuple[Gate, ...] = ()
        self.clashes: dict[str, str] = {}  # why a container could not start, by what it was to be
        self.has_siblings = False
        self._folder: sockets.SocketFolder | None = None
        self._dead_ends: dict[str, str] = {}  # addresses in place of gates that could not be opened
        self._server: Server | None = None
        self._loading = threading.Lock()
        if enabled and (engines := list(sockets.engines())):
            try:
                self._open(engines)
            except (AicrunError, OSError) as error:
                self._dead_ends = {variable: address.dead_end(os.getuid()) for variable, _ in engines}
                messages.warn(
                    "there is no place for the gate's socket, so only docker and podman by name can reach the engine.",
                    describe(error),
                    "With gate = false other clients reach it too, and are not fenced.",
                )

    def _open(self, engines: list[tuple[str, Engine]]) -> None:
        self._context = fs.memory_file("context")  # the gate must serve even if the record cannot be read
        self._notices, self._to_exec = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        folder = sockets.SocketFolder(self.record.header.token)
        self.opened, self._listeners = zip(*(folder.listen(*engine) for engine in engines), strict=True)
        self._folder = folder
        builders.mend(os.environ, self.opened[0].upstream)
        self._builder = builders.chosen(os.environ, self.opened[0].upstream)

    def configure(self, context: Context) -> Changes:
        """Give the watchdog the final context, and return the variables that lead the command to the gates."""
        changes = address.reversal(os.environ)
        if self.opened:
            os.write(self._context, json.dumps(files.encode(context)).encode())
        for variable, at in ({gate.variable: gate.address for gate in self.opened} | self._dead_ends).items():
            changes |= address.diversion(variable, at, os.environ)
        return changes

    def see_to(self) -> None:
        """Restore sockets that were deleted, and take in the watchdog's notices."""
        if self._folder is None:
            return
        self._folder.mend()
        for notice in sockets.read_notices(self._notices):
            if notice.kind == sockets.CLASH:
                self.clashes[notice.about] = notice.text
            elif notice.kind == sockets.NO_CLASH:
                self.clashes.pop(notice.about, None)
            elif notice.kind == sockets.SIBLINGS:
                self.has_siblings = True
            else:
                messages.say(notice.kind, notice.text)

    def close(self, *, containers_stay: bool = False) -> None:
        """Remove the sockets, and those of execs that have died."""
        if self._folder:
            self._folder.remove(containers_stay=containers_stay)
            builders.mend(os.environ, self.opened[0].upstream, self._builder)
            sockets.sweep()

    def close_those_of_steps(self) -> None:
        """Remove the folders that an allocation's steps have left for their containers."""
        if self._folder:
            with trace.ignoring(AicrunError, OSError):  # they hold only a few empty files
                self._folder.remove_those_of(step.header.token for step in self.record.children())

    def serve(self, lifeline: str) -> None:
        """Accept clients in threads of the watchdog, whose messages go to exec from now on."""
        if not self.opened:
            return
        sockets.notify_through(self._to_exec)
        messages.redirect(sockets.notify)
        for gate, listener in zip(self.opened, self._listeners, strict=True):
            threading.Thread(target=self._accept, args=(gate, listener, lifeline), daemon=True).start()

    def _accept(self, gate: Gate, descriptor: int, lifeline: str) -> None:
        listener = socket.socket(fileno=descriptor)
        while True:
            waiting.ready(descriptor, None)
            with trace.ignoring(OSError, RuntimeError):  # at the limit of files or threads, that client is turned away
                threading.Thread(target=self._answer, args=(listener.accept()[0], gate, lifeline), daemon=True).start()

    def _answer(self, client: socket.socket, gate: Gate, lifeline: str) -> None:
        with client, trace.ignoring(OSError, AicrunError):  # the client or the engine has gone
            if not self._server and client.recv(len(_PING), socket.MSG_PEEK) == _PING:
                _relay_ping(client, gate)
            elif server := self._load(lifeline):
                server.serve(client, gate)

    def _load(self, lifeline: str) -> "Server | None":
        with self._loading:
            try:
                if not self._server:
                    from aicrun.containers.gate.server import Server

                    context = files.decode(Context, json.loads(fs.read(f"/proc/self/fd/{self._context}")))
                    self._server = Server(self.record, context._replace(lifeline=lifeline))
            except Exception as error:
                trace.failure(error)
                advice = "With gate = false clients reach the engine directly, and only docker and podman are fenced."
                messages.warn(f"the gate to the engine cannot start: {describe(error)}", advice)
            return self._server


def _relay_ping(client: socket.socket, gate: Gate) -> None:
    """Answer a ping with no import: Docker's client waits only 2 s for that, and then fails on --device.

    Nothing here reads HTTP, so the engine gets a request of ours, and no byte of the client's.
    """
    with containers_engine.connect(gate.upstream) as engine:
        client.recv(1 << 16)
        engine.sendall(_PING + b"HTTP/1.1\r\nHost: docker\r\nConnection: close\r\n\r\n")
        while answer := engine.recv(1 << 16):
            client.sendall(answer)
