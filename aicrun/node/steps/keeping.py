"""--keep-on-failure: a job's exec tells of its command's failure, and then stays for shells to come."""

from aicrun import trace
from aicrun.node import membership
from aicrun.node.execution import Execution
from aicrun.records.verdict import Verdict
from aicrun.runs import watch


def stay_after_failure(execution: Execution, verdict: Verdict, seconds: float) -> Verdict:
    """Returns the verdict with its explanation, whatever has ended the stay."""
    upkeep, waiting = execution.upkeep, execution.watch
    if not (upkeep and verdict.code and verdict.source == "command") or execution.signalling.has_warned:
        return verdict
    verdict = execution.explained(execution.custody.placed(verdict))
    if verdict.retry:  # the node is at fault, and another attempt may be waiting
        return verdict
    # The command's time limit and the runner's lease have had their day.
    waiting.conditions, waiting.deadline = [watch.on_file(execution.record.sentinel)], None
    waiting.add(watch.on_file(upkeep.look_at_record))
    waiting.add(membership.Pulse(execution.record, execution.lookout).beat)
    waiting.on_signal = lambda number: None
    end = waiting.clock.now() + seconds
    with trace.ignoring(watch.Ended, OSError):
        execution.note_end_of_output()
        execution.record.write("kept", verdict)
        while waiting.clock.now() < end:
            upkeep.see_to()
            execution.command.reap()
            waiting.doze(0.25, execution.lookout)
    return verdict
