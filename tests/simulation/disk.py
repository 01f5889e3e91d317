"""The state directory as each host sees it through NFS. The files are real, so the real code that writes them runs.

A host remembers for a minute that a name was missing, until it opens that name's folder. Every write is a
step of the kernel's, and is stamped by the simulated clock.
"""

import builtins
import collections
import errno
import io
import os
from pathlib import Path

from aicrun.records import nfs

REMEMBERED = 60


class Disk:
    def __init__(self, kernel, root):
        self.kernel, self.root = kernel, f"{root}/"
        self.missed = {}  # by host and folder: each name, and when it was found missing
        self.changes = collections.Counter()  # by folder. Its real time would differ from one replay to the next
        self.on_write = lambda path: None
        self._exists = os.path.lexists

    def replacements(self):
        reading = self._reading
        return [
            *((os, name, self._placing(getattr(os, name))) for name in ("link", "replace", "rename")),
            (nfs, "stamp", lambda folder: self.changes[os.fspath(folder)]),
            (os, "utime", self._touching(os.utime)),
            (os, "mkdir", self._making(os.mkdir)),
            (os, "open", reading(os.open, refreshes=True)),
            (os, "listdir", reading(os.listdir, refreshes=True)),
            (os.path, "lexists", self._lexists),
            (builtins, "open", reading(builtins.open)),
            (io, "open", reading(io.open)),
            (Path, "touch", self._stamping(Path.touch)),
            (Path, "write_text", self._stamping(Path.write_text)),
        ]

    def _ours(self, path):
        if self.kernel.thread and not isinstance(path, int) and (name := os.fspath(path)).startswith(self.root):
            return name
        return None

    def _memory(self):
        return self.missed.setdefault(self.kernel.current.host, {})

    def _hidden(self, name):
        memory = self._memory()
        while len(name) > len(self.root):
            name, _, last = name.rpartition("/")
            if name in memory and self.kernel.time - memory[name].get(last, -REMEMBERED) < REMEMBERED:
                return True
        return False

    def _miss(self, name):
        folder, _, last = name.rpartition("/")
        while not self._exists(folder):
            folder, _, last = folder.rpartition("/")
        self._memory().setdefault(folder, {})[last] = self.kernel.time

    def _learn(self, path):
        """Having tried to make a name, a host knows that it is there."""
        folder, _, last = os.fspath(path).rpartition("/")
        self._memory().get(folder, {}).pop(last, None)

    def _reading(self, real, refreshes=False):
        def read(path=".", *arguments, **options):
            name = self._ours(path)
            if name is None:
                return real(path, *arguments, **options)
            mode = arguments[0] if arguments else options.get("mode", "r")
            if mode & os.O_CREAT if isinstance(mode, int) else mode[0] != "r":
                self._learn(name)
            elif self._hidden(name):
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", name)
            try:
                opened = real(path, *arguments, **options)
            except FileNotFoundError:
                self._miss(name)
                raise
            if refreshes:
                self._memory().pop(name, None)
            return opened

        return read

    def _lexists(self, path):
        name = self._ours(path)
        if name and self._hidden(name):
            return False
        found = self._exists(path)
        if name and not found:
            self._miss(name)
        return found

    def _placing(self, real):
        def place(source, target, **options):
            name = self._ours(target)
            if name:
                if os.path.basename(source).startswith("."):  # a draft, which has just been written
                    os.utime(source, (self.kernel.wall(), self.kernel.wall()))
                self.kernel.step()
                self._learn(name)
            real(source, target, **options)
            if name:
                self.changes[os.path.dirname(name)] += 1
                self.on_write(name)

        return place

    def _touching(self, real):
        def touch(path, *arguments, **options):
            real(path, *arguments, **options)
            if name := self._ours(path):
                self.changes[name] += 1

        return touch

    def _making(self, real):
        def make(path, *arguments, **options):
            if self._ours(path):
                self._learn(path)
            real(path, *arguments, **options)

        return make

    def _stamping(self, real):
        def write(path, *arguments, **options):
            if self._ours(path):
                self.kernel.step()
            result = real(path, *arguments, **options)
            if self._ours(path):
                os.utime(path, (self.kernel.wall(), self.kernel.wall()))
            return result

        return write
