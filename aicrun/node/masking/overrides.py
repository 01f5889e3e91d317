"""Noticing a mask that does not do what its script means it to.

That ends the run once it is certain to matter. Until then it gets one warning.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NoReturn

from aicrun import messages, options, programs, trace
from aicrun.containers import shims
from aicrun.containers.context import Context
from aicrun.errors import Refusal
from aicrun.gpus import masks
from aicrun.gpus.masks import CUDA, HIP, MASKS, ROCR
from aicrun.gpus.model import KFD, Machine, listing
from aicrun.health import holders
from aicrun.node.masking import sources
from aicrun.records.identity import command_line_of, environment_of, stat_of
from aicrun.records.record import Record
from aicrun.records.verdict import Verdict
from aicrun.runs import processes
from aicrun.runs.watch import Ended
from aicrun.schedulers import batch

# The masks of these are on their way to be translated.
_PASSING_ON = ("aicrun", *shims.SCHEDULER_PROGRAMS, *shims.CONTAINER_PROGRAMS)
_TO_OTHER_NODES = ("srun", "ssh", "rsh", "pdsh")
_HYDRA = r"(pmi|bstrap)_proxy\b"  # MPICH's and Intel's daemons, which give every rank the first node's variables
_FOR_RANKS = "Start the ranks with srun, or put `aicrun exec --` in front of their program."
_FOR_CUDA = 'Set masks = "rocr,cuda" (AICRUN_MASKS=rocr,cuda), and aicrun leaves HIP\'s mask unset.'
PICK_FROM_LIST = f"Keep {ROCR} as aicrun has set it, or pick from its entries. Count from 0 with {HIP}."


def look(record: Record, context: Context, machine: Machine) -> None:
    """Check the masks with which the command's processes were started."""
    for pid in processes.descendants(is_leaf=lambda pid: _hands_over(command_line_of(pid))):
        argv, env = command_line_of(pid), environment_of(pid)
        if not argv or argv != command_line_of(pid):  # it has ended, or become another program meanwhile
            continue
        program, held = os.path.basename(argv[0]), {name: env[name] for name in MASKS if name in env}
        is_passing_on = _hands_over(argv) or any(os.path.basename(word) in _PASSING_ON for word in argv)
        if program in _TO_OTHER_NODES and (stat := stat_of(pid)):
            if why := _copying(argv, command_line_of(stat.ppid), context):
                end_run(record, why, _FOR_RANKS)
        elif held and held != context.masking.values and not is_passing_on:
            _judge(pid, program, held, record, context, machine)


def note_launch(command: Sequence[str], launcher: Sequence[str], record: Record, context: Context) -> None:
    """Refuse an srun that would take this node's mask to others. The run ends too: a launcher may hide our error."""
    if why := _copying(command, launcher, context):
        record.root.cancel(Verdict.of_error(refusal := Refusal(why, _FOR_RANKS)))
        raise refusal


def end_run(record: Record, *lines: str) -> NoReturn:
    """End this exec and the rest of its run, so that no script can pass over the failure."""
    verdict = Verdict.of_error(Refusal(*lines))
    with trace.ignoring(OSError):
        record.root.cancel(verdict)
    raise Ended(verdict)


def _hands_over(argv: Sequence[str]) -> bool:
    """To another exec, which looks after what is below it."""
    return bool(programs.command_of_myself(argv)) or any(
        os.path.basename(word) in ("aicrun", "srun") for word in argv[:3]
    )


def _copying(command: Sequence[str], launcher: Sequence[str], context: Context) -> str:
    """Return what is wrong if this call of srun or ssh copies our mask to other nodes, and else nothing."""
    if not (context.allocation.is_bound_to_node and context.masking.values):
        return ""
    name, value = next(iter(context.masking.values.items()))
    words = " ".join([*command, *launcher])
    is_copied = re.search(f"{_HYDRA}|-x {name}|{name}=['\"]?{re.escape(value)}", words)
    if not is_copied or re.search(r"-g?env(none|list)\b", words) or _stays_on(context.allocation.node, command):
        return ""
    if re.search(r"\baicrun exec\b", sources.read([*launcher, *command]).text):  # each rank gets masks of its own
        return ""
    return f"the launcher copies {name} to other nodes, where it does not name the job's GPUs."


def _stays_on(node: str, command: Sequence[str]) -> bool:
    """Return whether a call of srun or ssh starts its command on this node only."""
    if os.path.basename(command[0]) != "srun":
        return node in command or "localhost" in command
    given = batch.SRUN.scan(list(command[1:]))[0]
    if nodes := options.last(given, "nodelist"):
        return nodes == node
    return "1" in (options.last(given, "nodes"), options.last(given, "ntasks"))


def _judge(pid: int, program: str, held: Mapping[str, str], record: Record, context: Context, machine: Machine) -> None:
    ours, allocation = context.masking.values or {}, context.allocation
    shown = " ".join(f"{name}={value}" for name, value in held.items() if value != ours.get(name))
    seen = masks.shown(held, machine)
    owned = {gpu.device for gpu in (*allocation.gpus, *(allocation.rest_of_job or ()))}
    if foreign := [gpu for gpu in seen if gpu.device not in owned]:  # whether it uses them, the driver says
        _once(
            record,
            "foreign",
            f"{program} has {shown or f'no {ROCR}'}, so it sees {listing(foreign)}. That is not {allocation.owner}'s.",
            PICK_FROM_LIST,
        )
        return
    if allocation.gpus and not seen and allocation.node_count > 1 and "GPU-" in shown:
        topic, lines = (
            "travels",
            (f"{program} sees no GPU on {allocation.node}: {shown} is another node's.", _FOR_RANKS),
        )
    elif _is_overridden(held, context, machine):
        why = f"{program} runs with {CUDA}={held[CUDA]}, but aicrun's {HIP}={ours[HIP]} overrides that."
        topic, lines = "overridden", (why, _FOR_CUDA)
    else:
        return
    if holders.descriptors_of(pid, KFD if machine.vendor == "amd" else "/dev/nvidiactl"):
        end_run(record, *lines)
    _once(record, topic, *lines)


def _is_overridden(held: Mapping[str, str], context: Context, machine: Machine) -> bool:
    """Return whether a process would see other GPUs without the HIP mask that we have chosen for it."""
    ours = context.masking.values or {}
    if context.settings.masks != "auto" or HIP not in ours or held.get(HIP) != ours[HIP]:
        return False
    without = {name: value for name, value in held.items() if name != HIP}
    return held.get(CUDA) not in (None, ours.get(CUDA)) and masks.shown(held, machine) != masks.shown(without, machine)


def _once(record: Record, topic: str, *lines: str) -> None:
    with trace.ignoring(OSError):
        if not record.root.marked(f"mask-{topic}") and record.root.write(f"marks/mask-{topic}", {}, replace=False):
            messages.warn(*lines)
