"""How soon a run that is told to end has ended."""

import statistics
import time

from tests.bench.measuring import SUBMITIT, TOOLS, TRIALS, medians, row
from tests.rig.cluster import STUBBORN
from tests.waiting import until

# Runs inside the cluster, as root. It cancels, and then notes when the containers' processes and the job have gone.
STOPWATCH = """
import json, os, select, subprocess, sys, time
job, cancel = sys.argv[1:]
def output(line):
    return subprocess.check_output(line, shell=True, text=True).split()
pids = output("docker inspect -f {{.State.Pid}} $(docker ps -qf name=payload)")
waiting = [os.pidfd_open(int(pid)) for pid in pids]
began = time.monotonic()
subprocess.Popen(cancel, shell=True, stdout=subprocess.DEVNULL)
if (child := os.fork()) == 0:
    while job and output(f"squeue -h -j {job}"):
        time.sleep(0.02)
    print(time.monotonic() - began, file=open("freed", "w"), flush=True)
    os._exit(0)
for pidfd in waiting:
    select.select([pidfd], [], [])
dead = time.monotonic() - began
os.waitpid(child, 0)
print(json.dumps([dead, float(open("freed").read())]))
"""


def killing(cluster):
    """Slurm has freed the GPUs once squeue no longer lists the job."""
    row("Containers that ignore TERM", "`docker kill` (s)", "Dead after (s)", "GPUs free after (s)")
    cluster.write("stopwatch.py", STOPWATCH)
    cluster.write(
        "many",
        f"#!/bin/bash\nfor n in $(seq $1); do docker run -d --name payload$n rig/busybox {STUBBORN}; done; echo ready; sleep 300",
    )
    for name, count, rounds, flags in [
        ("1, `scancel`", 1, 5, ""),
        ("1, `scancel -f -s KILL`", 1, 5, "-f -s KILL"),
        ("50, `scancel`", 50, 3, ""),
        ("50, `scancel -f -s KILL`", 50, 3, "-f -s KILL"),
    ]:
        times = []
        for _ in range(rounds):
            for script in (f"./many {count}", f"aicrun exec -- ./many {count}; true"):
                job = cluster.sbatch(script)
                until(lambda job=job: "ready" in job.output, timeout=300)
                line = (
                    f"{job.id} 'scancel {flags} {job.id}'" if "aicrun" in script else "'' 'docker kill $(docker ps -q)'"
                )
                times.append(cluster.json(f"python3 stopwatch.py {line}", "root"))
                cluster.run(f"scancel {job.id}; docker ps -aqf name=payload | xargs -r docker rm -f", "root")
                until(lambda: not cluster.jobs() and not cluster.containers())
        bare, ours = medians(times[::2]), medians(times[1::2])
        row(name, bare[0], *ours)


def cancelling(cluster):
    row("A container that ignores TERM", "Until job and container are gone (s)", "Left after 10 s")
    cluster.write("via_submitit.py", SUBMITIT)
    cluster.write("job", f"#!/bin/bash\ndocker run --rm --name payload rig/busybox {STUBBORN}")
    cases = [(f"TERM to `{tool}`", "ci", line.format("./job"), "kill -TERM {pid}") for tool, line in TOOLS.items()]
    cases.append(
        (
            "TERM to `aicrun submit --host`",
            "other",
            f"env AICRUN_STATE_DIR={cluster.state} aicrun submit --host head -- {{cwd}}/job",
            "kill -TERM {pid}",
        )
    )
    in_script = "sbatch --wait --wrap 'aicrun exec -- ./job; true'"
    cases += [
        (f"`{how}`, exec in a batch script", "ci", in_script, how + " {job}")
        for how in ("scancel", "scancel -f -s KILL")
    ]
    cases += [(f"{name} to exec", "ci", in_script, f"kill -{name} {{exec}}") for name in ("TERM", "KILL")]
    cases.append(
        ("`aicrun cleanup --job`", "ci", in_script, f"AICRUN_STATE_DIR={cluster.state} aicrun cleanup --job {{job}}")
    )
    for name, *case in cases:
        times, leftovers = zip(*(cancel_once(cluster, *case) for _ in range(TRIALS)), strict=True)
        left = max(leftovers, key=len)
        row(name, "-" if left else statistics.median(times), ", ".join(left) or "nothing")


def cancel_once(cluster, user, line, cancel):
    """The seconds that it took, and what was left."""
    run = cluster.spawn("exec " + line.format(cwd=cluster.cwd), user)
    until(lambda: cluster.run("docker logs payload").stdout)
    ids = {
        "pid": run.pid,
        "job": cluster.jobs()[0],
        "exec": min(cluster.processes("python.*aicrun exec"), default=0),
    }
    watcher = f"""
        began=$(date +%s.%N); ({cancel.format(**ids)}) >/dev/null 2>&1 &
        while left=$(squeue -h -o job; docker ps -a --filter name=payload --format container); [ "$left" ] && ((SECONDS < 10)); do sleep 0.05; done
        echo $began $(date +%s.%N) $left
    """
    began, ended, *left = cluster.sh(watcher, user).split()
    cluster.run("squeue -h -o %A | xargs -r scancel; docker rm -f payload")
    until(lambda: not cluster.jobs() and not cluster.containers())
    return float(ended) - float(began), left


def hanging(cluster):
    row("What hangs", "Under", "TERM to exit (s)", "`--timeout` to exit (s)")
    for what, daemon, verb in [
        ("the engine", "dockerd", "exec --scheduler local"),
        ("the engine", "dockerd", "submit"),
        ("the controller", "slurmctld", "submit"),
        ("the state directory", "bindfs", "exec --scheduler local"),
        ("the state directory", "bindfs", "submit"),
    ]:
        trials = [[hang_once(cluster, daemon, verb, limit) for limit in (0, 4)] for _ in range(TRIALS)]
        row(what, f"`{verb.split()[0]}`", *medians(trials))


def hang_once(cluster, daemon, verb, limit):
    """The seconds to the exit, from when the limit is due. Without a limit, they are from a TERM."""
    cluster.state = f"/home/shared/{cluster.cwd.rpartition('/')[2]}"
    work = "docker run rig/busybox sh -c 'echo started; sleep 300'"
    run = cluster.spawn(f"exec aicrun {verb} --timeout {limit} -- {work}")
    run.await_output("started\n")
    due = time.monotonic() + limit
    cluster.freeze(daemon)
    if not limit:
        run.signal("TERM")
    run.wait()
    took = time.monotonic() - due
    cluster.reset()
    return took
