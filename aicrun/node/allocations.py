"""What this process may use: the GPUs of the exec above it, or else those that the scheduler gives it."""

from aicrun import text
from aicrun.ci import runner as ci
from aicrun.containers import labels
from aicrun.containers.context import Context
from aicrun.gpus.inventory import inventory
from aicrun.gpus.model import Machine, listing
from aicrun.node import watchdog
from aicrun.probe import Probe
from aicrun.records.identity import Process, this_host
from aicrun.records.record import Record
from aicrun.records.store import Store
from aicrun.schedulers import detect
from aicrun.schedulers.base import Allocation, Scheduler
from aicrun.settings import Settings


def resolve(
    settings: Settings, above: Context | None, *, on_head: bool = False
) -> tuple[Scheduler | None, Machine, Allocation]:
    """The scheduler is None where there is nothing to reserve from it."""
    probe = Probe()
    if above:
        machine, outer = inventory(probe, above.settings.vendor), above.allocation
        gpus = tuple(machine.by_node(gpu.device) or gpu for gpu in outer.gpus)
        return None, machine, outer._replace(gpus=gpus, evidence=(*outer.evidence, "inherited from the exec above"))
    scheduler, machine = detect.survey(settings, probe)
    if on_head:
        evidence = "this is the command of `aicrun run`, which is in no job"
        return None, machine, Allocation(scheduler.name, probe.host, (), (evidence,))
    return scheduler, machine, detect.allocation_of(scheduler, machine)


def context_for(
    allocation: Allocation, settings: Settings, record: Record | None, above: Context | None, until: Process | None
) -> Context:
    """With no record, for a dry run."""
    marks = labels.of_job(allocation.job)
    token = record.header.token if record else "0" * 16
    marks |= {labels.EXEC: token, labels.RUN: record.key if record else "dry-run"}
    if above:
        marks[labels.SCOPE], shared = above.labels[labels.SCOPE], above.shared_scope
    elif allocation.job:
        shared = marks[labels.SCOPE]
    else:
        marks[labels.SCOPE], shared = token, _shared_scope(until)
    return Context(allocation, settings, marks, detect.whereabouts(settings), shared)


def borrow(offer: Allocation, count: int | None, record: Record) -> Allocation | None:
    """On a plain host, a detached container of this very session holds its GPUs until the session ends.

    To wait for those would be to wait for ever, so a command that cannot do without them shares them.
    """
    if offer.scheduler != "local" or not offer.gpus:
        return None
    from aicrun.records import lifecycle

    scope, lenders = _shared_scope(watchdog.anchor(None)), {}
    for other in Store.of(record).unfinished(this_host(), quiet=True):
        is_holding = other.marked("holding") and lifecycle.keeper_of(other) == "alive"
        context = other.salvage("context", Context) if is_holding else None
        if context and context.shared_scope == scope:
            lenders[other] = {gpu.device for gpu in context.allocation.gpus}
    held = tuple(gpu for gpu in offer.gpus if any(gpu.device in devices for devices in lenders.values()))
    if not held or (count is not None and count <= len(offer.gpus) - len(held)):
        return None
    for lender in lenders:
        lender.write(f"borrowers/{record.header.token}", record.header.creator)
    evidence = f"a detached container of this session holds {listing(held)}"
    return offer._replace(gpus=held, evidence=(*offer.evidence, evidence)).narrowed(count)


def _shared_scope(until: Process | None) -> str:
    """Outside a job, detached containers belong to the CI job or the login."""
    return text.digest(str(ci.on_runner() or until))
