"""Many runs of one account at once, each with an exit code of its own.

python -m tests.simulation.crowd [RUNS...]
"""

import contextlib
import sys
import tracemalloc

from aicrun.ci.runner import Names
from aicrun.records.record import Record
from aicrun.runs.plan import Plan
from tests.simulation import programs
from tests.simulation.invariants import TIMEOUT, require
from tests.simulation.site import Case, Site


class Crowd(Site):
    """All are queued before any runs. Every tenth loses its session on the way."""

    def __init__(self, count):
        self.count = count
        super().__init__(Case(wait=10, duration=5))

    def code_of(self, run):
        return int(run.key.removeprefix("run")) % 7

    def see_through(self):
        kernel = self.kernel
        kernel.run(8)
        for session in kernel.living("session")[::10]:
            kernel.end(session, 137)
        while kernel.living():
            require(kernel.time < 1000 + TIMEOUT, "a run never ended")
            kernel.run(5)
        for number in range(self.count):
            record = Record(self.state / "runs" / f"run{number}")
            require(record.verdict().code == self.code_of(record), f"{record.key} gave {record.verdict()}")
        require(len(self.shown) == len(self.commands) == self.count, "a verdict was not shown, or a command ran twice")
        require(
            not [*self.state.glob("live/*/[!.]*")] and not any(job.is_live for job in self.jobs), "something is left"
        )

    def _connect(self, host):
        for number in range(self.count):
            plan = Plan("submit", f"token{number}", Names(f"run{number}", "", "work"), ("work",))
            self.kernel.spawn(host, "client", lambda plan=plan: programs.client(self, plan, local=True))


def main(counts):
    print("| Simulated runs at once | Peak memory per run (kB) | Scheduler calls per run |")
    for count in counts:
        tracemalloc.start()
        with contextlib.closing(Crowd(count)) as crowd:
            crowd.see_through()
        print(
            f"| {count} | {tracemalloc.get_traced_memory()[1] / count / 1000:.0f} | {crowd.slurm.calls / count:.1f} |"
        )
        tracemalloc.stop()


if __name__ == "__main__":
    main(map(int, sys.argv[1:] or (100, 1000)))
