"""What the benchmarks share."""

import json
import re
import statistics

PYTHON = "/run/rig/venv/bin/python"
TRIALS = 3  # of whatever takes many seconds

# Runs inside the cluster. The commands take turns, so that a busy moment hits them alike.
TIMER = """
import json, shlex, statistics, subprocess, sys, time
rounds, commands = int(sys.argv[1]), sys.argv[2:]
times = {command: [] for command in commands}
for _ in range(rounds + 1):
    for command in commands:
        began = time.perf_counter()
        subprocess.run(shlex.split(command), check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        times[command].append(time.perf_counter() - began)
        time.sleep(0.4 * ("docker" in command))
print(json.dumps({command: statistics.median(found[1:]) for command, found in times.items()}))
"""
SUBMITIT = """
import sys, submitit
executor = submitit.SlurmExecutor("submitit")
executor.update_parameters(use_srun=False)
executor.submit(submitit.helpers.CommandFunction(sys.argv[1:])).result()
"""
TOOLS = {
    "aicrun submit": "aicrun submit -- {}",
    "srun": "srun {}",
    "sbatch --wait": "sbatch --wait -o /dev/null {}",
    "submitit": f"{PYTHON} via_submitit.py {{}}",
}


def row(*cells):
    print(
        "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def medians(trials):
    """Of each figure, over the trials."""
    return [statistics.median(figures) for figures in zip(*trials, strict=True)]


def timed(cluster, rounds, commands, prefix="", run=None):
    cluster.write("timer.py", TIMER)
    quoted = " ".join(json.dumps(command) for command in commands)
    return list(json.loads((run or cluster.sh)(f"{prefix} python3 timer.py {rounds} {quoted}")).values())


def resident(cluster, pattern, field="VmRSS"):
    pids = [pid for pid, line in cluster.processes(pattern).items() if not line.startswith("bash")]
    sizes = cluster.run(f"grep -h {field} " + " ".join(f"/proc/{pid}/status" for pid in pids), "root").stdout
    return round((sum if field == "VmRSS" else max)(map(int, re.findall(r"\d+", sizes))) / 1024)
