"""Putting aicrun's code on the simulated hosts: the World that it is given, and the operating system below it."""

import contextlib
import json
import os
import signal

from aicrun import fs, messages
from aicrun.head import spawn
from aicrun.head.session import Session
from aicrun.records import changes, files, identity
from aicrun.records.record import Record
from aicrun.runs import processes
from aicrun.runs.world import World
from aicrun.worktrees.checkout import Checkout
from tests.simulation.scheduler import FakeLocal, FakeSlurm


class FakeSignals:
    def __init__(self, kernel):
        self.wait = kernel.await_signals
        kernel.current.catches = True

    def catch(self, numbers):
        pass

    def wake(self):
        pass


class FakeWorld(World):
    def __init__(self, site):
        super().__init__(site.settings)
        self.site, self.clock = site, site.kernel

    def scheduler(self, name=""):
        if name == "local":
            return FakeLocal(self.settings, self.site.local)
        return FakeSlurm(self.settings, self.site.slurm)

    def signals(self):
        return FakeSignals(self.clock)


class System:
    """What aicrun asks of the operating system directly: who lives, how to start or end a process, and git."""

    def __init__(self, site):
        self.site, self.kernel = site, site.kernel
        self._urandom = os.urandom

    @contextlib.contextmanager
    def installed(self, disk):
        kernel = self.kernel
        replacements = [
            *disk.replacements(),
            (identity, "_here", self.here),
            (identity, "uptime", kernel.uptime),
            (identity, "stat_of", self.stat_of),
            (identity.Process, "current", staticmethod(lambda: kernel.current.identity)),
            (identity.Process, "signal", lambda process, number, group=False: self.signal(process, number)),
            (changes, "_dnotify", lambda *arguments, **options: contextlib.nullcontext()),
            (spawn, "start_detached", self.start_session),
            (processes, "end", self.end_processes),
            (Checkout, "make", System.check_out),
            (fs, "mount_table", list),
            (messages, "_sink", lambda level, text: None),
            (os, "_exit", kernel.exit),
            (os, "chdir", lambda path: None),
            (os, "environ", {"PATH": "/nowhere"}),
            (os, "urandom", lambda size: kernel.random.randbytes(size) if kernel.thread else self._urandom(size)),
        ]
        originals = [(owner, name, vars(owner)[name]) for owner, name, _ in replacements]
        try:
            for replacement in replacements:
                setattr(*replacement)
            yield
        finally:
            for original in originals:
                setattr(*original)

    def here(self):
        host = self.kernel.current.host if self.kernel.current else "nowhere"
        return host, self.kernel.boot_of(host), "0"

    def stat_of(self, pid):
        return identity.Stat("S", 0, 0, 0, 0) if self.kernel.processes[pid].alive else None

    def signal(self, process, number):
        if process.alive():
            self.kernel.send(self.kernel.processes[process.pid], number)

    @contextlib.contextmanager
    def start_session(self, record, stdin, held, *, leave_login):
        kernel, parent, told, closed = self.kernel, self.kernel.current, [], []

        def main():
            while parent.alive and not closed:
                kernel.sleep(0)
            if told:
                orders = files.decode(spawn.Orders, json.loads(told[0]))
                Session(Record(record.path), orders, FakeWorld(self.site)).run()

        kernel.step()
        yield spawn.SessionProcess(kernel.spawn(parent.host, "session", main).identity, told.append)
        closed.append(True)

    def end_processes(self, record, grace, spared, first):
        self.kernel.step()
        here, token = self.kernel.current.host, record.header.token
        found = [process for process in self.kernel.living() if (process.host, process.token) == (here, token)]
        for process in found:
            self.kernel.send(process, signal.SIGKILL)
        return bool(found), []

    @staticmethod
    def check_out(checkout, ref, commit, tree):
        tree.mkdir(parents=True)
        checkout._git.pause(1)
        return "0" * 40
