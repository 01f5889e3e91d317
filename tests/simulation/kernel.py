"""Time and processes. Each thread is a greenlet, and a seeded generator decides which one runs next."""

import heapq
import itertools
import random
import signal

import greenlet

from aicrun.clock import Clock
from aicrun.records import identity

EPOCH = 1_700_000_000
OVERSLEEP = 2  # a sleep promises only its least, and few long turns cost less than many short ones
SLOW_CALLS = 0.1  # the share of writes and calls before which others get to run
FIRST_PID = 5_000_000  # beyond any real one


class Killed(BaseException):
    """Unwinds a dead process. Whatever it tries on the way raises this again."""


class Process:
    def __init__(self, kernel, host, role, token):
        self.host, self.role, self.token = host, role, token
        self.identity = identity.Process(host, kernel.boot_of(host), "0", next(kernel.pids), 0)
        self.alive, self.code = True, None
        self.threads, self.signals, self.on_exit = [], [], []
        self.catches = role == "session"  # it starts with its signals held
        self.frozen_until = 0
        self.steps_to_live = None


class Thread:
    def __init__(self, process, main):
        self.process, self.greenlet = process, greenlet.greenlet(main)
        self.turn, self.listens = None, False


class Kernel(Clock):
    def __init__(self, seed):
        self.random, self.time = random.Random(seed), 1000.0
        self.pids, self.turns = itertools.count(FIRST_PID), itertools.count()
        self.processes, self.boots, self.queue = {}, {}, []
        self.thread, self.main = None, greenlet.getcurrent()
        self.on_start = self.on_crash = lambda process: None

    @property
    def current(self):
        return self.thread and self.thread.process

    def boot_of(self, host):
        return f"boot {self.boots.get(host, 0)}"

    def uptime(self):
        return self.time - self.boots.get(self.current.host, 0)

    def living(self, role=None):
        return [process for process in self.processes.values() if process.alive and role in (None, process.role)]

    def now(self):
        return self.time

    def wall(self):
        return EPOCH + self.time

    def sleep(self, seconds):
        self._wait(seconds + self.random.random() * OVERSLEEP)

    def wait(self, event, seconds):
        self.sleep(seconds)

    def alarm(self, seconds, action):
        """It is for a write that hangs, which none does here."""
        return lambda: None

    def every(self, seconds, action):
        def repeat():
            while True:
                self.sleep(seconds)
                action()

        self._start_thread(self.current, repeat)

    def await_signals(self, seconds):
        thread, process = self.thread, self.current
        if not process.signals:
            thread.listens = True
            self.sleep(seconds)
            thread.listens = False
        received, process.signals = process.signals, []
        return received

    def step(self):
        """Before each write and each call. Here a process may crash, or fall behind the others."""
        process = self.current
        if process.steps_to_live is not None:
            process.steps_to_live -= 1
            if process.steps_to_live < 0 and process.alive:
                self.on_crash(process)
                self.end(process, 128 + signal.SIGKILL)
        if not process.alive:
            raise Killed
        if self.random.random() < SLOW_CALLS:
            self._wait(self.random.random())

    def spawn(self, host, role, main, token=""):
        process = Process(self, host, role, token)
        self.processes[process.identity.pid] = process
        self._start_thread(process, lambda: self.end(process, main() or 0))
        self.on_start(process)
        return process

    def join(self, process):
        waiter = self.thread
        process.on_exit.append(lambda: self._schedule(waiter, self.time))
        while process.alive:
            self._wait(3600)
        return process.code

    def exit(self, code):
        self.end(self.current, code)
        raise Killed

    def end(self, process, code):
        if process.alive:
            process.alive, process.code = False, code
            for callback in process.on_exit:
                callback()

    def send(self, process, number):
        if number == signal.SIGKILL or not process.catches:
            self.end(process, 128 + number)
            return
        process.signals.append(number)
        for thread in process.threads:
            if thread.listens:
                self._schedule(thread, self.time)

    def reboot(self, host):
        self.boots[host] = self.time
        for process in self.living():
            if process.host == host:
                self.end(process, 128 + signal.SIGKILL)

    def after(self, seconds, action):
        heapq.heappush(self.queue, (self.time + seconds, self.random.random(), next(self.turns), action))

    def run(self, seconds, until=lambda: False):
        """Returns whether `until` came true."""
        end = self.time + seconds
        while not until():
            if not self.queue or self.queue[0][0] > end:
                self.time = end
                return False
            self.time, _, turn, due = heapq.heappop(self.queue)
            if not isinstance(due, Thread):
                due()
            elif due.turn == turn and due.process.alive:
                self._resume(due)
        return True

    def shut_down(self):
        for process in self.processes.values():
            process.alive = False
            for self.thread in process.threads:
                if self.thread.greenlet:
                    self.thread.greenlet.throw(Killed)
        self.thread = None

    def _start_thread(self, process, main):
        def guarded():
            try:  # noqa: SIM105
                main()
            except Killed:
                pass

        thread = Thread(process, guarded)
        thread.greenlet.parent = self.main
        process.threads.append(thread)
        self._schedule(thread, self.time)

    def _schedule(self, thread, time):
        thread.turn = next(self.turns)
        heapq.heappush(self.queue, (time, self.random.random(), thread.turn, thread))

    def _resume(self, thread):
        if thread.process.frozen_until > self.time:
            self._schedule(thread, thread.process.frozen_until)
            return
        self.thread = thread
        try:
            thread.greenlet.switch()
        finally:
            self.thread = None

    def _wait(self, seconds):
        if not self.current.alive:
            raise Killed
        self._schedule(self.thread, self.time + seconds)
        self.main.switch()
