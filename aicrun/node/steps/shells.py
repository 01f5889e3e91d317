"""Letting shells into a run that is no allocation. Its step server starts only when one asks."""

import subprocess
from collections.abc import Mapping

from aicrun import programs
from aicrun.records import files
from aicrun.records.identity import Process
from aicrun.records.record import STEPS, Record


class Shells:
    """Starts the step server when a shell asks. `env` and `cwd` are the command's, which a shell gets too."""

    def __init__(self, record: Record, env: Mapping[str, str], cwd: str) -> None:
        self.record, self.env, self.cwd = record, env, cwd
        self._settled: set[str] = set()
        self._server: Process | None = None

    def see_to(self) -> None:
        new = set(files.names(self.record.root.path / STEPS)) - self._settled
        if not new or (self._server and self._server.alive()):
            return
        from aicrun.runs import steps

        if any(steps.waiting_for(self.record, self._settled)):
            null = subprocess.DEVNULL
            argv = programs.myself("_steps")
            server = programs.start(argv, env=self.env, cwd=self.cwd, stdin=null, stdout=null, stderr=null)
            self._server = Process.of(server.pid)
