"""What runs cost the controller and the head node, as they grow."""

import re
import statistics
import time

from tests.bench.measuring import row
from tests.waiting import until

WINDOW = 20


def queries_during(cluster, action):
    """By sdiag: the requests that only ask."""
    cluster.sh("sdiag --reset", "root")
    action()
    counts = re.findall(r"(REQUEST_\w+) .*? count:(\d+)", cluster.sh("sdiag", "root"))
    return sum(int(count) for kind, count in counts if "_INFO" in kind and kind != "REQUEST_STATS_INFO")


def waiting_jobs(cluster):
    """Three windows in a row, from the moment at which the last job is submitted."""
    row(f"Controller queries in {WINDOW} s", "Median", "Most", "Cancel of the run (s)")
    for name, count, line in [
        ("50 held jobs, each under `sbatch --wait`", 50, "./many 50 --wait"),
        ("50 held jobs under one `run`", 50, "aicrun run -- ./many 50"),
        ("1,000 held jobs under one `run`", 1000, "aicrun run -- ./many 1000"),
    ]:
        each = "sbatch --hold -o /dev/null $2 --wrap true" + (" &" if "--wait" in line else ";")
        cluster.write("many", f"#!/bin/bash\nfor n in $(seq $1); do {each} done; ${{2:+wait}}")
        run = cluster.spawn(f"exec {line}")
        until(lambda run=run, count=count: run.stdout.count("Submitted") == count, timeout=900)
        counts = [queries_during(cluster, lambda: time.sleep(WINDOW)) for _ in range(3)]
        began = time.monotonic()
        run.signal("TERM"), run.wait()
        row(name, statistics.median(counts), max(counts), "-" if cluster.jobs() else time.monotonic() - began)
        cluster.reset()


def tasks(cluster):
    row("Two steps of 16 tasks on 2 nodes", "Controller queries")
    cluster.write("job", "#!/bin/sh\nsrun true; srun true")
    for tool in ("sbatch --wait -o /dev/null {} job", "aicrun submit {} -- job"):
        line = tool.format("-N2 -n16 --gres=gpu:2")
        row(
            f"`{tool.partition(' {}')[0]}`",
            statistics.median(queries_during(cluster, lambda line=line: cluster.sh(line)) for _ in range(5)),
        )


def crowd(cluster):
    """The jobs are held until all are submitted, so that every run is alive at once. Five start each second."""
    row(
        "Runs at once",
        "Right verdicts",
        "Memory per run (MB)",
        f"Queries per run in {WINDOW} s",
        "Release to last return (s)",
    )
    for count in (30, 300):
        one = '(aicrun submit --hold --gpus 1 -- sh -c "echo $n; exit $((n % 7))" >out$n 2>err$n; echo $? >code$n) &'
        run = cluster.spawn(f"for n in $(seq {count}); do {one} sleep 0.2; done; wait")
        until(lambda count=count: all(is_queued_or_over(cluster, n + 1) for n in range(count)), timeout=900)
        time.sleep(2 * WINDOW)
        queries = queries_during(cluster, lambda: time.sleep(WINDOW))
        memory = proportional(cluster, "python")
        began = time.monotonic()
        cluster.sh(f"scontrol release {','.join(cluster.jobs())}")
        until(lambda run=run: run.process.poll() is not None, timeout=900)
        took = time.monotonic() - began
        right = sum(
            (cluster.read(f"out{n}"), cluster.read(f"code{n}")) == (f"{n}\n", f"{n % 7}\n") for n in range(1, count + 1)
        )
        row(count, right, memory / count, queries / count, took)
        cluster.assert_nothing_left()
        cluster.reset()


def is_queued_or_over(cluster, number):
    return "is waiting" in cluster.read(f"err{number}") or cluster.read(f"code{number}")


def proportional(cluster, pattern):
    """In MB, with each shared page counted once."""
    files = " ".join(f"/proc/{pid}/smaps_rollup" for pid in cluster.processes(pattern))
    return sum(map(int, re.findall(r"(?m)^Pss: +(\d+)", cluster.run(f"cat {files}", "root").stdout))) / 1024
