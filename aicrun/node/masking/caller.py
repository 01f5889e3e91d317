"""The masks that exec's caller has set, as in `HIP_VISIBLE_DEVICES=1 aicrun exec`. Any others are replaced."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from aicrun import text
from aicrun.gpus.masks import CUDA, HIP, NONE, ROCR
from aicrun.gpus.model import Gpu
from aicrun.records.identity import ancestors, environment_of
from aicrun.schedulers.base import Allocation

_PLACE = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SPUR_JOB_ID", "SPUR_STEP_ID")


class Wish(NamedTuple):
    name: str
    value: str
    was: str | None  # as the scheduler or the exec above gave it
    is_certain: bool = True  # else it may as well have come from the submitter's shell, or count the whole host

    def within(self, gpus: Sequence[Gpu]) -> list[Gpu] | None:
        """None unless it means some of these. A script picks from the list that it was given, or counts from 0."""
        words, given = self.value.split(","), (self.was or "").split(",")
        if not self.is_certain:
            return None
        if self.value in ("", NONE):
            return []
        if len(given) == len(gpus) and set(words) <= set(given):
            return [gpus[given.index(word)] for word in dict.fromkeys(words)]
        known = {name: gpu for at, gpu in enumerate(gpus) for name in (str(at), gpu.uuid) if name}
        return [known[word] for word in dict.fromkeys(words)] if set(words) <= set(known) else None


def wishes(
    allocation: Allocation, vendor: str, parent: Mapping[str, str] | None, *, is_nested: bool
) -> dict[str, Wish]:
    """`parent` is what the nearest exec has exported, be that on another node. `is_nested` if it is right above."""
    names = (ROCR, HIP, CUDA) if vendor == "amd" else (CUDA,)
    present = {name: os.environ[name] for name in names if name in os.environ}
    present = {name: value for name, value in present.items() if value != (parent or {}).get(name)}
    if not present or (allocation.scheduler == "pod" and not is_nested):
        return {}
    given, is_certain = (parent or {}) if is_nested else _at_start(allocation), True
    if given is None:
        # A scheduler gives all of its masks one value, and sets no HIP mask.
        given = dict.fromkeys((ROCR, CUDA), present.get(names[0], "")) if allocation.job else {}
        is_certain = text.is_number(allocation.step)
    changed = (name for name, value in present.items() if value != given.get(name))
    return {name: Wish(name, present[name], given.get(name), is_certain) for name in changed}


def _at_start(allocation: Allocation) -> dict[str, str] | None:
    """The variables with which the script or task began. None if this process has taken its place."""
    if allocation.scheduler == "spur" and allocation.rest_of_job and os.environ.get("SPUR_NTASKS", "1") != "1":
        return None  # the first process is SPUR's wrapper, which gives each task other masks than it has itself
    here, first = [os.environ.get(name) for name in _PLACE], None
    for process in ancestors() if allocation.job else ():
        variables = environment_of(process.pid)
        if [variables.get(name) for name in _PLACE] == here:
            first = variables
    return first
