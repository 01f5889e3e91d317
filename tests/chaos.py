"""`make chaos`: the full path beside a neighbour, with one fault at a random instant.

    python -m tests.chaos FIRST_SEED COUNT     random trials
    python -m tests.chaos writes               a kill at every write-ahead point in turn

A seed fixes the fault and its delay; the machine's timing still varies.
"""

import random
import subprocess
import sys
import time

from tests.rig.cluster import RIG, Cluster
from tests.rig.runner import Runner
from tests.waiting import until

PARTIES = {
    "runner": ("other", "bin/aicrun submit"),
    "ssh": ("other", "/ssh -T"),
    "agent": ("ci", "stdin.buffer"),
    "session": ("ci", "_session"),
    "exec": ("ci", "main.. _job"),
    "docker client": ("ci", "docker run --device"),
    "guard client": ("ci", "docker run --interactive"),
}
FAULTS = [(party, signal) for party in PARTIES for signal in ("KILL", "STOP", "TERM")]
FAULTS += [("job", "scancel"), ("job", "scancel -f -s KILL")] * 2
FAULTS += [("controller", "restart"), ("state", "full"), ("state", "denied")]
PAYLOAD = """
    #!/bin/sh -e
    setsid sleep 300 &
    docker run --device /dev/dri -v $PWD:/w rig/busybox sh -c "trap '' TERM; mkdir -p /w/root/owned; echo started; sleep $2"
    touch $1/finished
"""


class Trial:
    def __init__(self, cluster, seconds):
        self.cluster = cluster
        if not cluster.neighbours:
            cluster.neighbour(container=True)
        cluster.fresh(keep_neighbours=True)
        repo, commit = cluster.repository({"test.sh": PAYLOAD})
        self.arguments = (
            f"--gpus 1 -w node1 --grace 1 --repo {repo} --ref {commit} -- ./test.sh {cluster.cwd} {seconds}"
        )

    def judge(self, run, *, may_need_cleanup):
        cluster = self.cluster
        code = run.wait()
        assert code != 0 or cluster.path("finished").exists(), f"exit 0 for a run that did not finish\n{run.stderr}"
        assert "Traceback" not in run.stderr and "internal error" not in run.stderr, run.stderr
        if may_need_cleanup:
            until(
                lambda: cluster.run("aicrun cleanup --orphans").returncode == 0 and not cluster.leftovers(),
                explain=cluster.leftovers,
            )
        else:
            until(
                lambda: not cluster.leftovers() or self.only_an_unstarted_guard(),
                explain=lambda: f"{cluster.leftovers()}\n{run.stderr}",
            )
            if cluster.leftovers():
                cluster.sh("aicrun cleanup --orphans")
        cluster.assert_nothing_left()
        return code

    def only_an_unstarted_guard(self):
        """A job killed between the guard's create and start leaves that, empty, for the next exec or cleanup."""
        unstarted = self.cluster.sh(
            "docker ps -a --filter status=created --filter label=aicrun.guard --format '{{.Names}}'"
        )
        return self.cluster.leftovers() == {"containers": unstarted.split()}


def random_trial(cluster, seed):
    chance = random.Random(seed)
    (party, fault), endless = chance.choice(FAULTS), chance.random() < 0.5
    trial = Trial(cluster, 300 if endless else 1)
    if party == "state":
        cluster.sh("mkdir state; mount -t tmpfs -o size=32m,uid=4242,mode=755 none state", "root")
    transport = "openssh" if party == "ssh" else chance.choice(["openssh", "paramiko"])
    settings = "AICRUN_SSH_TIMEOUT=6 AICRUN_LEASE=8"
    run = Runner(cluster, transport).spawn(f"{settings} exec aicrun submit --host head {trial.arguments}")

    def victims():
        if party == "job":
            return cluster.jobs()
        user, pattern = PARTIES.get(party, PARTIES["runner"])
        return sorted(pid for pid, line in cluster.processes(pattern, user).items() if not line.startswith("bash"))

    until(lambda: victims() or run.process.poll() is not None)
    time.sleep(chance.choice([0.2, 1, 3]) * chance.random())  # the random instant
    pause, hit = chance.uniform(0.2, 4), victims()
    if party == "controller":
        cluster.stop_controller(), time.sleep(pause), cluster.start_controller()
    elif party == "state":
        harm, mend = (
            ("cat /dev/zero >state/fill", "rm state/fill") if fault == "full" else ("chmod 0 state", "chmod 755 state")
        )
        cluster.sh(f"{harm}; sleep {pause}; {mend}", "root")
    elif hit and party == "job":
        cluster.run(f"{fault} {hit[0]}")
    elif hit:
        victim = chance.choice(hit)  # for exec: itself or its watchdog
        cluster.kill(fault, victim)
        if fault == "STOP":
            time.sleep(pause), cluster.kill("CONT", victim)

    # These must end the run by themselves. After any other, an endless run is cancelled as a user would.
    fatal = hit and (party == "job" or (party in ("runner", "docker client") and fault == "KILL"))
    if endless and not fatal:
        until(lambda: "started" in run.stdout or run.process.poll() is not None, explain=lambda: run.stderr)
        if run.process.poll() is None and (party, fault) != ("runner", "TERM"):
            run.signal("TERM")
    elif fault == "TERM" and party == "docker client":
        until(lambda: run.process.poll() is not None, explain=lambda: run.stderr)
    code = trial.judge(run, may_need_cleanup=party == "state")
    if party == "state":
        cluster.sh("umount -l state", "root")
    return f"{party}: {fault}{'' if hit else ' (too late)'}, exit {code}"


def write_ahead_trial(cluster, number):
    """None once `number` is past the run's last write."""
    trial = Trial(cluster, 0)
    subprocess.run(
        ["cc", "-shared", "-fPIC", RIG.with_name("kill-at.c"), "-o", cluster.path("kill-at.so"), "-ldl"], check=True
    )
    preload = f"LD_PRELOAD={cluster.cwd}/kill-at.so KILL_LOG={cluster.cwd}/writes KILL_AT={number}"
    code = trial.judge(cluster.spawn(f"{preload} exec aicrun submit {trial.arguments}"), may_need_cleanup=False)
    writes = cluster.read("writes").split()
    return f"killed after {writes[number - 1].partition('/state/')[2]}, exit {code}" if number <= len(writes) else None


def main(first, count=1000):
    cluster, violations = Cluster(), 0
    run, numbers = (
        (write_ahead_trial, range(1, 1000))
        if first == "writes"
        else (random_trial, range(int(first), int(first) + int(count)))
    )
    try:
        for number in numbers:
            try:
                if (outcome := run(cluster, number)) is None:
                    break
                print(number, outcome, flush=True)
            except AssertionError as error:
                violations += 1
                print(number, "VIOLATION", error, flush=True)
                cluster.reset()
    finally:
        cluster.down()
    print(f"{violations} violations")
    return bool(violations)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
