"""Noticing a mask that does not do what its script means it to. Each kind of trouble is told once in a run."""

import os
import re
from collections.abc import Mapping, Sequence

from aicrun import messages, programs, trace
from aicrun.containers import shims
from aicrun.containers.context import Context
from aicrun.gpus import masks
from aicrun.gpus.masks import CUDA, HIP, MASKS, ROCR
from aicrun.gpus.model import Machine, listing
from aicrun.records.identity import command_line_of, environment_of, stat_of
from aicrun.records.record import Record
from aicrun.runs import processes

# The masks of these are on their way to be translated.
_PASSING_ON = ("aicrun", *shims.SCHEDULER_PROGRAMS, *shims.CONTAINER_PROGRAMS)
_TO_OTHER_NODES = ("srun", "ssh", "rsh", "pdsh")
_HYDRA = r"(pmi|bstrap)_proxy\b"  # MPICH's and Intel's daemons, which give every rank the first node's variables
_COPIED = "mask-copied"
_FOR_RANKS = "Start the ranks with srun, or put `aicrun exec --` in front of their program. See the setting `masks`."


def look(record: Record, context: Context, machine: Machine) -> None:
    for pid in processes.descendants(is_leaf=lambda pid: _hands_over(command_line_of(pid))):
        argv, env = command_line_of(pid), environment_of(pid)
        if not argv or argv != command_line_of(pid):  # it has ended, or become another program meanwhile
            continue
        program, held = os.path.basename(argv[0]), {name: env[name] for name in MASKS if name in env}
        is_passing_on = _hands_over(argv) or any(os.path.basename(word) in _PASSING_ON for word in argv)
        if program in _TO_OTHER_NODES and (stat := stat_of(pid)):
            note_launch(argv, command_line_of(stat.ppid), record, context)
        elif held and held != context.masking.values and not is_passing_on:
            _judge(program, held, record, context, machine)
    tell_of_launch(record, context)


def _hands_over(argv: Sequence[str]) -> bool:
    """To another exec, which looks after what is below it."""
    return bool(programs.command_of_myself(argv)) or any(
        os.path.basename(word) in ("aicrun", "srun") for word in argv[:3]
    )


def is_bound_to_node(context: Context) -> bool:
    allocation = context.allocation
    return bool(allocation.gpus) and allocation.node_count > 1 and not allocation.portable


def note_launch(command: Sequence[str], launcher: Sequence[str], record: Record, context: Context) -> None:
    """For a command that is about to run on other nodes. exec does the telling: a launcher may discard our stderr."""
    name, value = _first_mask(context)
    words = " ".join([*command, *launcher])
    is_copied = re.search(f"{_HYDRA}|-x {name}|{name}=['\"]?{re.escape(value)}", words)
    if is_bound_to_node(context) and is_copied and not re.search(r"\baicrun exec\b|-g?env(none|list)\b", words):
        with trace.ignoring(OSError):
            record.mark(_COPIED)


def tell_of_launch(record: Record, context: Context) -> None:
    if is_bound_to_node(context) and record.marked(_COPIED):
        copied = f"{_first_mask(context)[0]} has been copied to other nodes, where it does not name the job's GPUs."
        _once(record, "travels", f"{copied} Ranks there may see none.", _FOR_RANKS)


def _first_mask(context: Context) -> tuple[str, str]:
    return next(iter((context.masking.values or {}).items()), (ROCR, ""))


def _judge(program: str, held: Mapping[str, str], record: Record, context: Context, machine: Machine) -> None:
    ours, allocation = context.masking.values or {}, context.allocation
    shown = " ".join(f"{name}={value}" for name, value in held.items() if value != ours.get(name))
    seen = masks.shown(held, machine)
    owned = {gpu.device for gpu in allocation.gpus}
    if foreign := [gpu for gpu in seen if gpu.device not in owned]:
        _once(
            record,
            "foreign",
            f"{program} has {shown or f'no {ROCR}'}, so it sees {listing(foreign)}. That is not {allocation.owner}'s.",
            "No kernel confines it here, so pick from the list that the command was given. See the setting `masks`.",
        )
    elif owned and not seen and allocation.node_count > 1 and "GPU-" in shown:
        _once(record, "travels", f"{program} sees no GPU on {allocation.node}: {shown} is another node's.", _FOR_RANKS)
    elif HIP in ours and held.get(HIP) == ours[HIP] and held.get(CUDA) not in (None, ours[HIP], ours.get(CUDA)):
        _once(
            record,
            "overridden",
            f"{program} runs with {CUDA}={held[CUDA]}, but aicrun's {HIP}={ours[HIP]} overrides that.",
            'Set masks = "rocr,cuda" (AICRUN_MASKS=rocr,cuda), and aicrun leaves HIP\'s mask unset.',
        )


def _once(record: Record, topic: str, *lines: str) -> None:
    with trace.ignoring(OSError):
        if not record.root.marked(f"mask-{topic}") and record.root.write(f"marks/mask-{topic}", {}, replace=False):
            messages.warn(*lines)
