"""`make bench`: aicrun beside the alternatives, on the test cluster, in one run.

python -m tests.bench [SECTION...]
"""

import json
import os
import re
import shlex
import statistics
import sys
import time

from tests.rig.cluster import STUBBORN, Cluster
from tests.rig.runner import Runner
from tests.waiting import until

PYTHON = "/run/rig/venv/bin/python"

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
CALLS = """
import docker, json, statistics, time
clients = [docker.DockerClient("unix:///run/docker.sock"), docker.from_env()]
calls = {"`run`": (20, lambda c: c.containers.run("rig/busybox", "true", remove=True)), "`ping`": (500, lambda c: c.ping())}
def once(call, client):
    began = time.perf_counter()
    call(client)
    return time.perf_counter() - began
times = {name: [[once(call, client) for client in clients] for _ in range(rounds)] for name, (rounds, call) in calls.items()}
print(json.dumps({name: [statistics.median(side) for side in zip(*found)] for name, found in times.items()}))
"""
STAMP = "import sys, time\nfor line in sys.stdin: print(time.time(), line, end='', flush=True)"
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


def timed(cluster, rounds, commands, prefix="", run=None):
    cluster.write("timer.py", TIMER)
    quoted = " ".join(json.dumps(command) for command in commands)
    return list(json.loads((run or cluster.sh)(f"{prefix} python3 timer.py {rounds} {quoted}")).values())


def startup(cluster):
    row("Start-up, in a job with 2 GPUs", "Baseline (s)", "aicrun (s)", "Ratio")
    bare, networked = "docker run --rm rig/busybox true", "docker run --rm --network none rig/busybox true"
    for name, rounds, baseline, ours in [
        ("`exec -- true` against `python -c 'import click'`", 40, f"{PYTHON} -c 'import click'", "aicrun exec -- true"),
        ("`exec -- docker run --rm IMAGE true` against the bare command", 20, bare, f"aicrun exec -- {bare}"),
        ("the same, with a network namespace for the container", 20, networked, f"aicrun exec -- {networked}"),
    ]:
        base, took = timed(cluster, rounds, [baseline, ours], "srun --gres=gpu:2")
        row(name, f"{base:.3f}", f"{took:.3f}", took / base)
    line = shlex.split(cluster.sh("srun --gres=gpu:2 aicrun exec --dry-run --in-image rig/busybox -- true"))
    same = [
        word for word in line[line.index("run") :] if not word.startswith(("--label", "--device", "--env=R", "--env=H"))
    ]
    written_out = f"aicrun exec --grace 3 -- docker {shlex.join(same)}"
    base, took = timed(cluster, 20, [written_out, "aicrun exec --in-image rig/busybox -- true"], "srun --gres=gpu:2")
    row("`exec --in-image` against the same `docker run` under exec", f"{base:.3f}", f"{took:.3f}", took / base)
    shim = cluster.sh("srun aicrun exec -- which docker").strip()
    base, took = timed(cluster, 10, ["docker images", f"{shim} images"])
    row("`docker images` through the shim", f"{base:.3f}", f"{took:.3f}", took / base)


def gate(cluster):
    """Both ways within one exec, by the same client. The archive is padded: the engine unpacks it, and has no layer to add."""
    row("Through the gate", "Direct (s)", "Gate (s)", "Ratio")
    cluster.write("calls.py", CALLS)
    cluster.sh("truncate -s 2000M padding; docker save -o big.tar rig/busybox; tar -rf big.tar padding")
    cluster.afterwards(f"rm {cluster.cwd}/big.tar")
    direct, within = "env DOCKER_HOST=unix:///run/docker.sock", "srun --gres=gpu:2 aicrun exec --"
    for name, rounds, command in [
        ("`docker version`", 40, "/usr/bin/docker version"),
        ("`docker ps`", 40, "/usr/bin/docker ps"),
        ("`docker run --rm IMAGE true`", 30, "/usr/bin/docker run --rm rig/busybox true"),
        ("`docker load` of 2 GB", 5, "/usr/bin/docker load -i big.tar"),
    ]:
        base, took = timed(cluster, rounds, [f"{direct} {command}", f"env {command}"], within)
        row(name, f"{base:.3f}", f"{took:.3f}", took / base)
    for name, (base, took) in cluster.json(f"{within} {PYTHON} calls.py").items():
        row(f"the Python SDK's {name}", f"{base:.4f}", f"{took:.4f}", took / base)


def following(cluster, seconds=75):
    """One job per tool, all at once. It prints the time now and then, and notes when it ends."""
    row(
        f"Following a job of {seconds} s",
        "End to return (s)",
        "Log delay (s)",
        "Scheduler calls in its last minute",
        "Memory (MB)",
    )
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
    for at, (tool, run) in enumerate(runs.items()):
        until(lambda run=run: run.process.poll() is not None, timeout=400)
        ended, returned = (float(cluster.read(f"{name}-{at}")) for name in ("ended", "returned"))
        delays = [float(a) - float(b) for a, b in re.findall(r"(?m)^([\d.]+) ([\d.]+)$", run.stdout)]
        calls = sum(ended - 60 < float(when) < ended for when in cluster.read(f"calls-{at}").split())
        live = f"{statistics.median(delays):.2f}, at most {max(delays):.2f}" if at < 2 else "not live"
        row(tool, returned - ended, live, calls if at in (0, 3) else "its own RPCs", memory[at])


def resident(cluster, pattern, field="VmRSS"):
    pids = [pid for pid, line in cluster.processes(pattern).items() if not line.startswith("bash")]
    sizes = cluster.run(f"grep -h {field} " + " ".join(f"/proc/{pid}/status" for pid in pids), "root").stdout
    return round((sum if field == "VmRSS" else max)(map(int, re.findall(r"\d+", sizes))) / 1024)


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
    for name, user, line, cancel in cases:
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
        row(name, "-" if left else float(ended) - float(began), ", ".join(left) or "nothing")
        cluster.run("squeue -h -o %A | xargs -r scancel; docker rm -f payload")
        until(lambda: not cluster.jobs() and not cluster.containers())


def hanging(cluster):
    row("What hangs", "Under", "TERM to exit (s)", "`--timeout` to exit (s)")
    work = "docker run rig/busybox sh -c 'echo started; sleep 300'"
    for what, daemon in (("the engine", "dockerd"), ("the controller", "slurmctld"), ("the state directory", "bindfs")):
        for verb in ("exec --scheduler local", "submit")[daemon == "slurmctld" :]:
            times = []
            for limit in (0, 4):
                cluster.state = f"/home/shared/{cluster.cwd.rpartition('/')[2]}"
                run = cluster.spawn(f"exec aicrun {verb} --timeout {limit} -- {work}")
                run.await_output("started\n")
                due = time.monotonic() + limit
                cluster.freeze(daemon)
                if not limit:
                    run.signal("TERM")
                run.wait()
                times.append(time.monotonic() - due)
                cluster.reset()
            row(what, f"`{verb.split()[0]}`", *times)


def remote(cluster):
    row("Over SSH, warm", "Seconds")
    runner = Runner(cluster)
    [local] = timed(cluster, 9, ["aicrun run -- true"])
    ssh, far = timed(cluster, 9, ["ssh head true", "aicrun run --host head -- true"], run=runner.sh)
    [builtin] = timed(cluster, 9, ["aicrun run --host head -- true"], "AICRUN_TRANSPORT=paramiko", runner.sh)
    for name, seconds in [
        ("`ssh head true`", ssh),
        ("`aicrun run -- true`", local),
        ("with `--host`", far),
        ("with `--host` and paramiko", builtin),
    ]:
        row(name, seconds)


def steps(cluster):
    row("A warm step over SSH", "`ssh head true` (s)", "Step (s)", "Difference (s)")
    runner = Runner(cluster)
    key = runner.sh("aicrun alloc --host head --gpus 2").strip()
    base, took = timed(cluster, 30, ["ssh head true", "aicrun step -- true"], f"AICRUN_IN={key}", runner.sh)
    row("`step -- true`", base, took, took - base)
    runner.sh(f"aicrun cleanup --run {key}")


def volume(cluster):
    gigabytes = int(os.environ.get("BENCH_GB", 10))
    row("Volume", "Seconds", "Largest process (MB)")
    for name, writer, size in [
        (f"a log of {gigabytes} GB", f"yes {'x' * 99} | head -c {gigabytes}000000000", gigabytes * 10**9),
        ("one line of 100 MB", "head -c 100000000 /dev/zero", 10**8),
    ]:
        began = time.monotonic()
        script = f"aicrun submit -- sh -c '{writer}; until [ -e go ]; do sleep 0.05; done; exit 1' | (head -c {size} | wc -c; cat)"
        run = cluster.spawn(script)
        until(lambda run=run, size=size: str(size) in run.stdout, timeout=900)
        row(name, time.monotonic() - began, resident(cluster, "python", "VmHWM"))
        cluster.write("go", ""), run.wait()
        cluster.sh(f"rm go {cluster.state}/runs/*/log")


def history(cluster):
    row("With 10,000 past runs", "None (s)", "10,000 (s)")
    commands = ["aicrun status", "aicrun nodes", "aicrun exec --scheduler local --gpus 0 -- true"]
    cluster.sh("aicrun submit -- true")
    before = timed(cluster, 5, commands)
    cluster.write(
        "fill.py",
        """
        import glob, os, shutil
        record, outcome = glob.glob("state/runs/*")[0], glob.glob("state/history/nodes/node1/*")[0]
        for n in range(10_000):
            shutil.copytree(record, f"state/runs/old-{n}")
            os.makedirs(folder := f"state/history/nodes/n{n % 50}", exist_ok=True)
            text = open(outcome).read().replace("node1", f"n{n % 50}").replace('"job": "', f'"job": "{n}')
            open(f"{folder}/{n:017}-x.json", "w").write(text)
        """,
    )
    cluster.sh("python3 fill.py")
    for command, empty, full in zip(commands, before, timed(cluster, 5, commands), strict=True):
        row(f"`{command}`", empty, full)


def main(names):
    cluster = Cluster()
    try:
        for section in (startup, gate, following, cancelling, hanging, remote, steps, volume, history):
            if not names or section.__name__ in names:
                section(cluster)
                cluster.reset()
                print()
    finally:
        cluster.down()


if __name__ == "__main__":
    main(sys.argv[1:])
