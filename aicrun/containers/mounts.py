"""The paths by which a daemon finds a job's files.

A job may have mounts of its own, such as the /tmp that Slurm's job_container/tmpfs gives it. The daemon is outside, and
would bind another folder of that name, or none.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from aicrun import fs, trace
from aicrun.containers import daemon
from aicrun.containers.engine import Engine


class DaemonView:
    """Our mounts beside those of an engine's daemon. If those are hidden, they are taken to be ours."""

    def __init__(self, ours: Sequence[fs.Mount], theirs: Sequence[fs.Mount]) -> None:
        self.ours, self.theirs = ours, () if theirs == ours else theirs

    @staticmethod
    def of(engine: Engine) -> "DaemonView":
        with trace.ignoring(OSError):  # /proc may hide other users' processes.
            if pid := daemon.pid_of(engine):
                return DaemonView(fs.mount_table(), fs.mount_table(pid))
        return DaemonView((), ())

    def path_of(self, path: str) -> str | None:
        """Return the daemon's path for one of ours, or None if it lies in a tmpfs that only the job has."""
        real = Path(os.path.realpath(path))
        if not self.theirs or (place := _place(real, self.ours)) == _place(real, self.theirs):
            return path
        device, within = place
        for mount in self.theirs:
            if mount.device == device and within.is_relative_to(mount.root):
                candidate = mount.point / within.relative_to(mount.root)
                if _place(candidate, self.theirs) == place:  # Another mount may cover it.
                    return str(candidate)
        # Two mounts of one file server's folder are two devices with the same files.
        return None if fs.mount_of(real, self.ours).kind == "tmpfs" else path


def _place(path: Path, table: Sequence[fs.Mount]) -> tuple[str, Path]:
    """Return the file system that holds a path, and the path from that one's root."""
    mount = fs.mount_of(path, table)
    return mount.device, mount.root / path.relative_to(mount.point)
