"""Ending a run once the driver shows one of its processes at work on a GPU that is not its job's."""

import os
import time
from collections.abc import Iterator

from aicrun import programs
from aicrun.containers import labels
from aicrun.containers.context import Context
from aicrun.gpus import masks
from aicrun.gpus.model import Gpu, Machine, listing
from aicrun.health import holders, readings
from aicrun.node.masking import overrides
from aicrun.probe import Probe
from aicrun.records import files
from aicrun.records.identity import ancestors, command_line_of, environment_of
from aicrun.records.record import Record
from aicrun.runs import processes

_LOOK_EVERY, _ASK_NVIDIA_EVERY = 1, 5  # to ask takes a process of its own


class ForeignUse:
    """Looks at the driver's list of processes for one exec."""

    def __init__(self, record: Record, context: Context, machine: Machine) -> None:
        self.record, self.context, self.machine = record, context, machine
        allocation = context.allocation
        self._owned = (*allocation.gpus, *(allocation.rest_of_job or ()))
        self._foreign = [gpu for gpu in machine.gpus if gpu.device not in {own.device for own in self._owned}]
        # The command of `aicrun run` on a cluster's head node is in no job, and has no neighbours.
        has_share = bool(allocation.job) or allocation.scheduler in ("local", "pod")
        self._knows_job = has_share and allocation.rest_of_job is not None
        self._is_ours: dict[int, bool] = {}  # for as long as the driver lists that pid
        self._due = 0.0

    def look(self) -> None:
        """Raise `Ended` if a process of the run has memory or a queue on another job's GPU."""
        if not self._knows_job:
            return
        for pid, gpu in self._on_amd() if self.machine.vendor == "amd" else self._on_nvidia():
            if holders.is_same_process(pid, gpu, self._shown_to(pid)):
                name = Probe().read_or(f"/proc/{pid}/comm").strip() or "a process"
                allocation = self.context.allocation
                overrides.end_run(
                    self.record,
                    f"the run was stopped: {name} (pid {pid}) uses {gpu.name if gpu else 'a GPU'} on "
                    f"{allocation.node}, which {allocation.owner} does not own.",
                    f"It owns: {listing(allocation.gpus)}",
                    overrides.PICK_FROM_LIST if self.machine.vendor == "amd" else f"Pick from {masks.CUDA}'s entries.",
                )

    def _on_amd(self) -> Iterator[tuple[int, Gpu | None]]:
        """Yield our pids with the foreign GPUs that they use. None stands for one that the kernel hides from us."""
        owned = {gpu.kfd_id for gpu in self._owned}
        if None in owned:
            return
        known = self._is_ours
        self._is_ours = {pid: known[pid] if pid in known else self._owns(pid) for pid in readings.amd_pids()}
        for pid in filter(self._is_ours.get, self._is_ours):
            for kfd_id in readings.amd_gpus_of(pid) - owned:
                yield pid, next((gpu for gpu in self._foreign if gpu.kfd_id == kfd_id), None)

    def _on_nvidia(self) -> Iterator[tuple[int, Gpu | None]]:
        """Yield the same, but ask the driver only about GPUs that a process has open and its mask shows."""
        if time.monotonic() < self._due:
            return
        pids = processes.descendants()
        suspects = {
            gpu
            for pid in pids
            for gpu in self._shown_to(pid)
            if gpu in self._foreign and holders.descriptors_of(pid, gpu.device)
        }
        self._due = time.monotonic() + (_ASK_NVIDIA_EVERY if suspects else _LOOK_EVERY)
        for reading in readings.read(list(suspects), "nvidia"):
            yield from ((pid, reading.gpu) for pid in reading.processes or () if pid in pids and self._owns(pid))

    def _owns(self, pid: int) -> bool:
        """Return whether a process descends from this exec, or is in one of its containers."""
        above = [process.pid for process in ancestors(pid)]
        if os.getpid() in above:
            return not any(map(self._has_own_gpus, [pid, *above[: above.index(os.getpid())]]))
        if not files.names(self.record.path / "engines"):  # it has started no container
            return False
        marks = container.labels if (container := holders.container_of(pid)) else {}
        return marks.get(labels.EXEC) == self.record.header.token and marks.get(labels.EXEMPT) != "all"

    def _has_own_gpus(self, pid: int) -> bool:
        """Return whether it begins another job or run, as a command on a plain host may start them."""
        is_job = programs.command_of_myself(command_line_of(pid)) == "_job"
        return is_job or environment_of(pid).get("AICRUN_RUN", self.record.key) != self.record.key

    def _shown_to(self, pid: int) -> list[Gpu]:
        """Return the GPUs that a process was started to see, or none if that cannot be read."""
        variables = environment_of(pid)
        is_read = variables or (os.access(f"/proc/{pid}/environ", os.R_OK) and command_line_of(pid))
        return masks.shown(variables, self.machine) if is_read else []
