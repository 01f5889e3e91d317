"""How soon a job's output and its end arrive."""

import os
import re
import statistics
import time

from tests.bench.measuring import SUBMITIT, TOOLS, TRIALS, medians, resident, row
from tests.waiting import until

STAMP = "import sys, time\nfor line in sys.stdin: print(time.time(), line, end='', flush=True)"
LIVE = ("aicrun submit", "srun")


def following(cluster, seconds=75):
    row(
        f"Following a job of {seconds} s",
        "End to return (s)",
        "Log delay (s)",
        "Scheduler calls in its last minute",
        "Memory (MB)",
    )
    trials = [follow_once(cluster, seconds) for _ in range(TRIALS)]
    for tool in TOOLS:
        returned, delay, worst, calls, memory = medians(trial[tool] for trial in trials)
        live = f"{delay:.2f}, at most {worst:.2f}" if tool in LIVE else "not live"
        row(tool, returned, live, "its own RPCs" if tool in ("srun", "sbatch --wait") else calls, memory)


def follow_once(cluster, seconds):
    """One job per tool, all at once. It prints the time now and then, and notes when it ends."""
    cluster.write("via_submitit.py", SUBMITIT), cluster.write("stamp.py", STAMP)
    cluster.write(
        "job", f"#!/bin/bash\nfor n in $(seq {seconds}); do date +%s.%N; sleep 0.987; done\ndate +%s.%N >ended-$1"
    )
    for program in ("squeue", "scontrol", "sacct"):
        path = cluster.wrap(program, "date +%s.%N >>calls-$TOOL")
    runs = {
        tool: cluster.spawn(
            f"export TOOL={at} {path}; {line.format(f'./job {at}')} | python3 stamp.py; date +%s.%N >returned-{at}"
        )
        for at, (tool, line) in enumerate(TOOLS.items())
    }
    until(lambda: runs["aicrun submit"].stdout.count("\n") >= 10)
    patterns = ["bin/aicrun submit|_session", "^srun", "sbatch --wait -o", "via_submitit.py ./job"]
    memory = [resident(cluster, pattern) for pattern in patterns]
    figures = {}
    for at, (tool, run) in enumerate(runs.items()):
        until(lambda run=run: run.process.poll() is not None, timeout=400)
        ended, returned = (float(cluster.read(f"{name}-{at}")) for name in ("ended", "returned"))
        delays = [float(a) - float(b) for a, b in re.findall(r"(?m)^([\d.]+) ([\d.]+)$", run.stdout)]
        delay, worst = (statistics.median(delays), max(delays)) if tool in LIVE else (0, 0)
        calls = sum(ended - 60 < float(when) < ended for when in cluster.read(f"calls-{at}").split())
        figures[tool] = (returned - ended, delay, worst, calls, memory[at])
    cluster.reset()
    return figures


def returning(cluster):
    row("From a command's end to the return", "srun (s)", "aicrun submit (s)")
    cluster.write("job", "#!/bin/bash\nsleep $1; date +%s.%N >ended")
    for name, seconds, rounds in (("a job of 1 s", 1, 9), ("a job that is silent for 15 s", 15, 3)):
        times = {"srun": [], "aicrun submit --": []}
        for _ in range(rounds):
            for tool, found in times.items():
                returned = float(cluster.sh(f"{tool} ./job {seconds}; date +%s.%N"))
                found.append(returned - float(cluster.read("ended")))
        row(name, *map(statistics.median, times.values()))


def volume(cluster):
    gigabytes = int(os.environ.get("BENCH_GB", 10))
    row("Volume", "Seconds", "Largest process (MB)")
    for name, writer, size in [
        (f"a log of {gigabytes} GB", f"yes {'x' * 99} | head -c {gigabytes}000000000", gigabytes * 10**9),
        ("one line of 100 MB", "head -c 100000000 /dev/zero", 10**8),
    ]:
        row(name, *medians(read_once(cluster, writer, size) for _ in range(TRIALS)))


def read_once(cluster, writer, size):
    began = time.monotonic()
    job = f"{writer}; until [ -e go ]; do sleep 0.05; done; exit 1"
    run = cluster.spawn(f"aicrun submit -- sh -c '{job}' | (head -c {size} | wc -c; cat)")
    until(lambda: str(size) in run.stdout, timeout=900)
    figures = (time.monotonic() - began, resident(cluster, "python", "VmHWM"))
    cluster.write("go", ""), run.wait()
    cluster.sh(f"rm go {cluster.state}/runs/*/log")
    return figures
