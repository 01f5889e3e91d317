"""A job's share of its node's CPUs and memory. The engine starts containers outside the job's cgroup."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from aicrun import text
from aicrun.errors import UsageError
from aicrun.probe import Probe
from aicrun.schedulers import hostlist
from aicrun.schedulers.base import Allocation, Memory

_UNLIMITED = 1 << 60  # cgroup v1 writes "no limit" as a number above this


class Share(NamedTuple):
    """Limits on CPUs and memory, each empty or 0 where there is none. Sizes are bytes."""

    cpus: tuple[int, ...] = ()
    nodes: tuple[int, ...] = ()  # of memory
    memory: int = 0
    with_swap: int = 0  # memory and swap together, as engines count it
    reserved: int = 0

    def narrowed(self, asked: "Share") -> "Share":
        """Return what a container gets of this share, which is never more than it has asked for."""
        memory = _least(self.memory, asked.memory)
        by_default = 2 * asked.memory if not asked.with_swap else 0  # Engines allow as much swap again.
        with_swap = _least(self.with_swap, asked.with_swap, by_default) if self.memory else asked.with_swap
        reserved = _least(asked.reserved, memory) if asked.reserved else 0
        return Share(_among(self.cpus, asked.cpus), _among(self.nodes, asked.nodes), memory, with_swap, reserved)


def of_job(allocation: Allocation, probe: Probe) -> Share:
    """Return the limits that the kernel holds this process to.

    Where Slurm does not constrain memory, the limit is what the job has asked for.
    """
    status = probe.read_or("/proc/self/status")
    cpus, nodes = (re.search(rf"{kind}_allowed_list:\s*(\S+)", status) for kind in ("Cpus", "Mems"))
    memory = _limit(probe, "memory.max", "memory.limit_in_bytes")
    if not memory and allocation.job:
        memory = _asked_of_slurm(allocation.memory, probe)
    swap = min(_values(probe, "memory.swap.max"), default=0)
    with_swap = max(memory + swap, _limit(probe, "memory.memsw.limit_in_bytes")) if memory else 0
    return Share(numbers(cpus[1] if cpus else ""), numbers(nodes[1] if nodes else ""), memory, with_swap)


def numbers(ranges: str) -> tuple[int, ...]:
    """Return the numbers in a list such as `0-3,8`."""
    return tuple(hostlist.indices(ranges.replace(" ", "")))


def listed(items: Iterable[int]) -> str:
    return ",".join(map(str, items))


def size(written: str) -> int:
    """Return the bytes in a size such as `512m` or `1.5GiB`, as engines read it."""
    match = re.fullmatch(r"(-?[0-9]{1,20}(?:\.[0-9]*)?) ?(?:([kmgtp])i?)?b?", written.lower() or "0")
    if not match:
        raise UsageError(f"{written!r} is not a size such as 512m or 4g.")
    return int(float(match[1]) * 1024 ** " kmgtp".index(match[2] or " "))


def _least(*sizes: int) -> int:
    return min((size for size in sizes if size > 0), default=0)


def _among(ours: Sequence[int], asked: Sequence[int]) -> tuple[int, ...]:
    """Return those of our CPUs or memory nodes that are asked for.

    A script cannot know which the job will get. If it names none of ours, it gets as many of them.
    """
    if not (ours and asked):
        return tuple(ours or asked)
    return tuple(number for number in ours if number in asked) or tuple(ours[: len(asked)])


def _limit(probe: Probe, *names: str) -> int:
    return _least(*(value for name in names for value in _values(probe, name)))


def _values(probe: Probe, name: str) -> Iterator[int]:
    """Yield the limits of this name in our cgroup and in each above it."""
    for controllers, path in re.findall(r"(?m)^[0-9]+:(memory|):(/.*)", probe.read_or("/proc/self/cgroup")):
        for folder in (PurePath(path), *PurePath(path).parents):
            value = probe.read_or(os.path.normpath(f"/sys/fs/cgroup/{controllers}/{folder}/{name}")).strip()
            if text.is_number(value) and int(value) < _UNLIMITED:
                yield int(value)


def _asked_of_slurm(asked: Memory | None, probe: Probe) -> int:
    """Return the job's memory on this node. The variables serve if the controller names none; srun sets none."""

    def number(name: str) -> int:
        value = probe.var(f"SLURM_{name}") or ""
        return int(value) if text.is_number(value) else 0

    if not (asked and any(asked)):
        asked = Memory(number("MEM_PER_NODE"), number("MEM_PER_CPU"), number("MEM_PER_GPU"))
    return (asked.per_node or asked.per_cpu * number("CPUS_ON_NODE") or asked.per_gpu * number("GPUS_ON_NODE")) << 20
