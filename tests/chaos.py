"""`make chaos`: the full path beside a neighbour, with one fault at a random instant.

    python -m tests.chaos FIRST_SEED COUNT     random trials
    python -m tests.chaos writes               a kill at every write-ahead point in turn

A seed fixes the fault and its delay; the machine's timing still varies. A fault that comes too late to hit
anybody proves nothing, so that trial is made again.
"""

import random
import subprocess
import sys
import time

from tests.rig.cluster import RIG, Cluster, Job
from tests.rig.runner import Runner
from tests.waiting import until

PARTIES = {
    "runner": ("other", "bin/aicrun submit"),
    "ssh": ("other", "/ssh .* -T "),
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

    def judge(self, run, *, may_need_cleanup, unkept=False):
        cluster = self.cluster
        code = run.wait()
        assert code != 0 or cluster.path("finished").exists(), f"exit 0 for a run that did not finish\n{run.stderr}"
        assert "Traceback" not in run.stderr and "internal error" not in run.stderr, run.stderr
        if may_need_cleanup:
            until(
                lambda: (
                    cluster.run("aicrun cleanup --orphans").returncode == 0 and set(cluster.leftovers()) <= {"records"}
                ),
                explain=cluster.leftovers,
            )
        else:
            until(
                lambda: set(cluster.leftovers()) <= {"records"} or self.only_an_unstarted_guard(),
                explain=lambda: f"{cluster.leftovers()}\n{run.stderr}",
            )
            if "containers" in cluster.leftovers():
                cluster.sh("aicrun cleanup --orphans")
        cluster.assert_nothing_left(unkept=unkept or may_need_cleanup)
        return code

    def only_an_unstarted_guard(self):
        """A job killed between the guard's create and start leaves that, empty, for the next exec or cleanup."""
        unstarted = self.cluster.sh(
            "docker ps -a --filter status=created --filter label=aicrun.guard --format '{{.Names}}'"
        )
        left = {kind: things for kind, things in self.cluster.leftovers().items() if kind != "records"}
        return left == {"containers": unstarted.split()}


class RandomTrial(Trial):
    def __init__(self, cluster, seed, *, sure):
        """A `sure` one has a command that never ends, and no delay."""
        self.chance = chance = random.Random(seed)
        (self.party, self.fault), self.endless = chance.choice(FAULTS), chance.random() < 0.5 or sure
        super().__init__(cluster, 300 if self.endless else 1)
        if self.party == "state":
            cluster.sh("mkdir state; mount -t tmpfs -o size=32m,uid=4242,mode=755 none state", "root")
        transport = "openssh" if self.party == "ssh" else chance.choice(["openssh", "paramiko"])
        settings = "AICRUN_SSH_TIMEOUT=6 AICRUN_LEASE=8"
        self.run = Runner(cluster, transport).spawn(f"{settings} exec aicrun submit --host head {self.arguments}")
        self.delay = 0 if sure else chance.choice([0.2, 1, 3]) * chance.random()

    def is_over(self):
        return self.run.process.poll() is not None

    def victims(self):
        """A fault of the controller or the disk needs a run to befall, and so waits for its session."""
        if self.party == "job":
            return self.cluster.jobs()
        user, pattern = PARTIES.get(self.party, PARTIES["session"])
        return sorted(pid for pid, line in self.cluster.processes(pattern, user).items() if not line.startswith("bash"))

    def strike(self):
        """Returns whether it hit."""
        until(lambda: self.victims() or self.is_over())
        time.sleep(self.delay)  # the random instant
        pause, victims = self.chance.uniform(0.2, 4), self.victims()
        if not victims:
            return False
        if self.party == "job":
            self.cluster.run(f"{self.fault} {victims[0]}")
            return Job(self.cluster, victims[0]).wait() != "COMPLETED"
        if self.party in ("controller", "state"):
            return self._interrupt_service(pause)
        victim = self.chance.choice(victims)  # for exec: itself or its watchdog
        hit = self.cluster.kill(self.fault, victim)
        if self.fault == "STOP":
            time.sleep(pause), self.cluster.kill("CONT", victim)
        return hit

    def _interrupt_service(self, pause):
        cluster = self.cluster
        if self.party == "controller":
            cluster.stop_controller()
        else:
            cluster.run("cat /dev/zero >state/fill" if self.fault == "full" else "chmod 0 state", "root")
        hit = not cluster.path("finished").exists()
        time.sleep(pause)
        if self.party == "controller":
            cluster.start_controller()
        else:
            cluster.sh("chmod 755 state; rm -f state/fill", "root")
        return hit

    def finish(self, hit):
        """Some faults must end the run by themselves. After any other, an endless run is cancelled as a user would."""
        party, fault, run = self.party, self.fault, self.run
        fatal = hit and (party == "job" or (party in ("runner", "docker client") and fault == "KILL"))
        if self.endless and not fatal:
            until(lambda: "started" in run.stdout or self.is_over(), explain=lambda: run.stderr)
            if not self.is_over() and (party, fault) != ("runner", "TERM"):
                run.signal("TERM")
        elif fault == "TERM" and party == "docker client":
            until(self.is_over, explain=lambda: run.stderr)
        code = self.judge(run, may_need_cleanup=party == "state")
        if party == "state":
            self.cluster.sh("umount -l state", "root")
        return code


def random_trial(cluster, seed):
    for sure in (False, True):
        trial = RandomTrial(cluster, seed, sure=sure)
        hit = trial.strike()
        code = trial.finish(hit)
        if hit:
            return f"{trial.party}: {trial.fault}, exit {code}"
    raise AssertionError(f"{trial.party}: {trial.fault} hit nobody")


def write_ahead_trial(cluster, number):
    """None once `number` is past the run's last write."""
    trial = Trial(cluster, 0)
    subprocess.run(
        ["cc", "-shared", "-fPIC", RIG.with_name("kill-at.c"), "-o", cluster.path("kill-at.so"), "-ldl"], check=True
    )
    preload = f"LD_PRELOAD={cluster.cwd}/kill-at.so KILL_LOG={cluster.cwd}/writes KILL_AT={number}"
    run = cluster.spawn(f"{preload} exec aicrun submit {trial.arguments}")
    code = trial.judge(run, may_need_cleanup=False, unkept=True)  # the client may die before there is a session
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
