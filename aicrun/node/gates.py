"""exec's side of its gates: their sockets, the process behind them, and what that has to tell."""

import json
import os
import signal
import socket
import subprocess
import threading
import time

from aicrun import memory, messages, programs, trace
from aicrun.containers.context import Context, Gate
from aicrun.containers.engine import Engine
from aicrun.containers.gate import address, builders, notices, sockets
from aicrun.errors import AicrunError, describe
from aicrun.node.lobby import Lobby
from aicrun.records import files
from aicrun.records.record import Record
from aicrun.runs.environment import Changes

_SHORT_LIVED, _TRIES = 2, 3


class Gates:
    """Until a client comes there is only a socket, so a command that starts no container pays for nothing else."""

    def __init__(self, record: Record, *, enabled: bool) -> None:
        self.record = record
        self.opened: tuple[Gate, ...] = ()
        self.clashes: dict[str, str] = {}  # why a container could not start, by what it was to be
        self.has_siblings = False
        self._folder: sockets.SocketFolder | None = None
        self._dead_ends: dict[str, str] = {}  # addresses in place of gates that could not be opened
        self._is_kept = True
        self._process: subprocess.Popen[bytes] | None = None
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
        self._briefing = memory.new_file("context")  # the gate must start even if the record cannot be read
        self._notices, self._to_exec = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        folder = sockets.SocketFolder(self.record.header.token)
        self.opened, self._listeners = zip(*(folder.listen(*engine) for engine in engines), strict=True)
        self._folder = folder
        builders.mend(os.environ, self.opened[0].upstream)
        self._builder = builders.chosen(os.environ, self.opened[0].upstream)

    def brief(self, context: Context) -> Changes:
        """Returns the variables that lead the command to the gates."""
        changes = address.reversal(os.environ)
        if self.opened:
            os.write(self._briefing, json.dumps(files.encode(context)).encode())
        for variable, at in ({gate.variable: gate.address for gate in self.opened} | self._dead_ends).items():
            changes |= address.diversion(variable, at, os.environ)
        return changes

    def see_to(self) -> None:
        if self._folder is None:
            return
        self._folder.mend()
        for notice in notices.waiting_in(self._notices):
            if notice.kind == notices.CLASH:
                self.clashes[notice.about] = notice.text
            elif notice.kind == notices.NO_CLASH:
                self.clashes.pop(notice.about, None)
            elif notice.kind == notices.SIBLINGS:
                self.has_siblings = True
            else:
                messages.say(notice.kind, notice.text)

    def close(self, *, containers_stay: bool = False) -> None:
        if self._folder:
            self._folder.remove(containers_stay=containers_stay)
            builders.mend(os.environ, self.opened[0].upstream, self._builder)
            sockets.sweep()

    def keep(self, lifeline: str) -> None:
        """In the watchdog, which lives for as long as any container is held."""
        if self.opened:
            threading.Thread(target=self._keep, args=(os.open(lifeline, os.O_RDONLY),), daemon=True).start()

    def end_gate(self) -> None:
        """In the watchdog, as it ends."""
        self._is_kept = False
        if self._process:
            self._process.kill()

    def _keep(self, lifeline: int) -> None:
        """A gate holds nothing that must last, so one that has died is simply started again by the next client."""
        lobby, failures = Lobby(self.opened, self._listeners), 0
        # The gate inherits this, and so no signal ends it before it is ready.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while True:
            lobby.await_client()
            if not self._is_kept:
                return
            began = time.monotonic()
            with trace.ignoring(OSError):
                self._run_gate(lifeline, lobby)
            failures = failures + 1 if time.monotonic() - began < _SHORT_LIVED else 0
            if failures >= _TRIES:  # or the clients would wait for ever
                notices.open_to(self._to_exec)
                notices.send("warning", "the gate to the engine cannot start.\nSet gate = false to do without.")
                lobby.turn_away()

    def _run_gate(self, lifeline: int, lobby: Lobby) -> None:
        line, gates_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with line:
            with gates_end:
                descriptors = (self._briefing, self._to_exec, lifeline, gates_end.fileno(), *self._listeners)
                argv = programs.myself("_gate", str(self.record.path), *map(str, descriptors))
                self._process = subprocess.Popen(argv, pass_fds=descriptors)
            with trace.ignoring(OSError):
                lobby.serve_until_ready(line)
        self._process.wait()
