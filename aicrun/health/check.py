"""Are the job's own GPUs fit to use: before the command starts, and again when it has ended."""

import time
from collections.abc import Sequence

from aicrun import messages, text, waiting
from aicrun.containers.context import Context
from aicrun.health import readings
from aicrun.health.readings import Reading
from aicrun.records.verdict import Finding
from aicrun.schedulers.base import Pause

BUSY = "gpu-busy"
_ENGINE_PATIENCE = 10
_TELL_ADMINS = "Tell the node's administrators: `aicrun nodes --report NODE` prints a ticket."


def before(context: Context, vendor: str, pause: Pause) -> tuple[list[Reading], list[Finding]]:
    """A busy GPU gets its chance: our own leftovers are removed, and it may drain for `gpu_wait` seconds."""
    deadline = None
    while True:
        now = readings.read(context.allocation.gpus, vendor)
        faults = [finding for reading in now for finding in broken(reading)]
        taken = [finding for reading in now if (finding := busy(reading, context))]
        if faults or not taken or (deadline and time.monotonic() >= deadline):
            for reading in now:
                for lines in doubts(reading):
                    messages.warn(*lines)
            return now, faults + taken
        if deadline is None:
            from aicrun.containers import removal
            from aicrun.containers.engine import Engine

            with waiting.briefly(_ENGINE_PATIENCE):
                for engine in Engine.installed():
                    removal.reap(engine, context.settings)
            deadline = time.monotonic() + context.settings.gpu_wait
            if context.settings.gpu_wait:
                messages.note(f"{taken[0].summary} Waiting up to {text.duration(context.settings.gpu_wait)} for it.")
        else:
            pause(0.5)


def broken(reading: Reading) -> list[Finding]:
    device = reading.gpu.device
    faults = [
        (reading.open_error, "gpu-lost", "cannot be opened", f"open(): {reading.open_error}"),
        (
            reading.uncorrectable,
            "ecc",
            "has uncorrectable ECC errors",
            f"uncorrectable errors: {reading.uncorrectable}",
        ),
        (reading.bad_pages, "bad-pages", "has bad memory that is not retired", f"bad pages: {reading.bad_pages}"),
        (reading.remap_failed, "bad-pages", "has bad memory that could not be remapped", "row remapping: failed"),
        (reading.compute_mode == "prohibited", "compute-mode", "accepts no work", "compute mode: prohibited"),
    ]
    return [
        Finding(cause, "node", f"{device} {what}.", evidence, _TELL_ADMINS, device, hard=True)
        for present, cause, what, evidence in faults
        if present
    ]


def doubts(reading: Reading) -> list[tuple[str, str]]:
    """What the administrators should hear of, though it neither stops a command nor counts against the node."""
    device, found = reading.gpu.device, []
    if reading.doubtful_pages:
        found.append(
            (
                f"{device} may have bad memory that is not retired.",
                f"bad pages marked F: {reading.doubtful_pages}. amdgpu before April 2024 marks retired pages so too.",
            )
        )
    if reading.remap_pending:  # the driver keeps work off that memory until the reset
        found.append((f"{device} needs a reset to replace bad memory.", "row remapping: pending"))
    return found


def busy(reading: Reading, context: Context) -> Finding | None:
    usage = reading.processes or {}
    # The card's figure also counts sibling partitions, which are other jobs' to fill.
    whole = None if reading.gpu.partitioned else reading.used_mib
    used = max(whole or 0, sum(usage.values()))
    exclusive = reading.compute_mode == "exclusive"
    if context.allocation.shared or (used <= context.settings.busy_mib and not (exclusive and usage)):
        return None
    from aicrun.health import holders

    if not any(usage.values()) and holders.unlisted_may_be_ours(reading.gpu, context):
        return None
    known = holders.identify(usage, reading.gpu, context)
    others = [pid for pid, holder in known.items() if not holder.ours]
    used -= sum(usage[pid] for pid, holder in known.items() if holder.ours)
    if used <= context.settings.busy_mib and not (exclusive and others):
        return None
    suspects = [pid for pid, holder in known.items() if not holder.ours or holder.unseen]
    named = [f"{known[pid].description}: {_size(usage[pid])}" for pid in suspects]
    of = f" of its {_size(reading.total_mib)}" if reading.total_mib and whole is not None else ""
    mode = " It is in exclusive compute mode, so it takes one process only." if exclusive else ""
    return Finding(
        BUSY,
        "neighbour",
        f"{reading.gpu.device} is busy: something else holds {_size(used)}{of}.{mode}",
        "held by " + ("; ".join(named) or "no process that the driver lists"),
        "Ask its owner to stop it, or run on another node.",
        reading.gpu.device,
    )


def after(earlier: Sequence[Reading], vendor: str) -> list[Finding]:
    """What broke while the command ran."""
    found = []
    for old, new in zip(earlier, readings.read([reading.gpu for reading in earlier], vendor), strict=True):
        if None not in (old.uncorrectable, new.uncorrectable) and (new.uncorrectable or 0) > (old.uncorrectable or 0):
            rise = f"uncorrectable errors rose from {old.uncorrectable} to {new.uncorrectable}"
            summary = f"{new.gpu.device} had uncorrectable ECC errors during the run."
            found.append(Finding("ecc", "node", summary, rise, _TELL_ADMINS, new.gpu.device, hard=True))
        known = {"ecc", *(finding.cause for finding in broken(old))}
        found += [finding for finding in broken(new) if finding.cause not in known]
        for lines in doubts(new):
            if lines not in doubts(old):
                messages.warn(*lines)
    return found


def hints(earlier: Sequence[Reading]) -> list[Finding]:
    """What is no fault, but explains a "busy or unavailable" on a GPU that looks idle."""
    advice = "Start one process per GPU, use MPS, or ask the administrators for the default mode."
    return [
        Finding("exclusive-mode", "code", f"{r.gpu.device} takes one process only.", "compute mode: exclusive", advice)
        for r in earlier
        if r.compute_mode == "exclusive"
    ][:1]


def _size(mib: int) -> str:
    return f"{mib / 1024:.0f} GiB" if mib >= 10240 else f"{mib} MiB"
