"""How much later a log line arrives through `aicrun submit` than through srun, on real NFS."""

import statistics
import subprocess
import time

from tests.vm.machines import Machines

LINES, PAUSE = 25, 3  # long enough to cross NFS's 30 s and 60 s
WRITER = f"sh -c 'for line in $(seq {LINES}); do date +%s.%N; sleep {PAUSE}; done'"


def lateness(site, launcher):
    """Arrival by this machine's clock, less writing by the node's. The offset between the two cancels out later."""
    argv = site.argv(f"{launcher} {WRITER}", "ci@head")
    with subprocess.Popen(argv, env=site.env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as run:
        found = [time.time() - float(line) for line in run.stdout]
    assert run.returncode == 0 and len(found) == LINES
    return found


def main():
    print("| NFS | Queued | First line | Median | Worst |\n|---|---|---|---|---|")
    with Machines() as site:
        for version in ("4.2", "3"):
            site.mount(f"vers={version}")
            site.fresh()
            baseline = statistics.median(lateness(site, "srun"))
            for queued in (0, 40):
                later = [late - baseline for late in lateness(site, f"aicrun submit --begin=now+{queued} --")]
                figures = (later[0], statistics.median(later), max(later))
                print(f"| {version} | {queued} s | " + " | ".join(f"{s:.1f} s" for s in figures) + " |", flush=True)


if __name__ == "__main__":
    main()
