"""`make chaos`: the full path beside a neighbour, with two faults at once, at a random instant.

    python -m tests.chaos FIRST_SEED COUNT     random trials
    python -m tests.chaos writes               a kill at every write-ahead point in turn

The variable WORKERS says how many clusters share the trials.

A seed fixes the faults and their delay; the machine's timing still varies. A fault that comes too late to hit
anybody proves nothing, so that trial is made again.
"""

import os
import random
import re
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from tests import faults
from tests.rig.cluster import RIG, Cluster
from tests.rig.runner import Runner
from tests.waiting import until

PAYLOAD = """
    #!/bin/sh -e
    setsid sleep 300 &
    docker run --device /dev/dri -v $PWD:/w rig/busybox sh -c "trap '' TERM; mkdir -p /w/root/$3; ln -s .. /w/root/loop; echo started with /dev/dri/render*; sleep $2"
    touch $1/finished
    exit $4
"""
# Each of the first is watched only by the second. If both are hit at once, nobody is left to clean up.
LAST_WATCHERS = [({"runner", "ssh", "agent"}, {"session"}), ({"job", "exec"}, {"guard", "guard client"})]


class Trial:
    def __init__(self, cluster, seconds, *, depth=1, code=0):
        self.cluster = cluster
        if not cluster.neighbours:
            cluster.neighbour(container=True)
        cluster.fresh(keep_neighbours=True)
        repo, commit = cluster.repository({"test.sh": PAYLOAD})
        self.arguments = (
            f"--gpus 1 -w node1 --grace 1 --repo {repo} --ref {commit} --collect '**/test.sh' "
            f"-- ./test.sh {cluster.cwd} {seconds} {'d/' * depth} {code}"
        )

    def judge(self, run, *, may_need_cleanup, orphaned=False):
        cluster = self.cluster
        code = run.wait()
        assert code != 0 or cluster.path("finished").exists(), f"exit 0 for a run that did not finish\n{run.stderr}"
        gpus = re.findall(r"renderD\d+", run.stdout)
        assert set(gpus) <= set(cluster.gpus(3, 1)), f"its container saw {gpus}"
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
        cluster.assert_nothing_left(orphaned=orphaned or may_need_cleanup)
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
        chance = random.Random(seed)
        first = chance.choice(faults.ALL)
        second = chance.choice([fault for fault in faults.ALL if fault[0] != first[0]])
        self.faults = [faults.Fault(cluster, *fault, chance.random()) for fault in (first, second)]
        self.endless, self.code = chance.random() < 0.5 or sure, chance.choice([0, 0, 3])
        depth = chance.choice([1, 1, 1, 1100])
        if ("state", "hangs") in (first, second):  # that is on FUSE, where merely making a deep tree can take minutes
            depth = 1
        super().__init__(cluster, 300 if self.endless else 1, depth=depth, code=self.code)
        self.has_own_disk = bool({("state", "is full"), ("state", "is denied")} & {first, second})
        if self.has_own_disk:
            cluster.mount("state")
        elif ("state", "hangs") in (first, second):
            cluster.state = f"/home/shared/{cluster.cwd.rpartition('/')[2]}"
        elif seed % 4:  # in the others, faults also strike while aicrun ships itself
            cluster.warm_up()
        transport = "openssh" if "ssh" in (first[0], second[0]) else chance.choice(["openssh", "paramiko"])
        settings = "AICRUN_SSH_TIMEOUT=6 AICRUN_LEASE=8"
        self.run = Runner(cluster, transport).spawn(f"{settings} exec aicrun submit --host head {self.arguments}")
        self.delay = 0 if sure else chance.choice([0.2, 1, 3]) * chance.random()
        self.gap = 0 if sure else chance.choice([0, 0.1, 0.5]) * chance.random()

    def is_over(self):
        return self.run.process.poll() is not None

    def has_lost_shims(self):
        """A run must fail once its shims are purged, since a call may have passed them by."""
        is_purged = any(fault.party == "shims" for fault in self.faults)
        return is_purged and self.run.wait() == 75 and "the shims were lost" in self.run.stderr

    def strike(self):
        until(lambda: all(fault.victims() for fault in self.faults) or self.is_over())
        time.sleep(self.delay)  # the random instant
        victims = [fault.victims() for fault in self.faults]
        with ThreadPoolExecutor() as pool:
            first = pool.submit(self.faults[0].strike, victims[0])
            time.sleep(self.gap)
            self.faults[1].strike(victims[1])
            first.result()
        for fault, its_victims in zip(self.faults, victims, strict=True):
            fault.confirm(its_victims)

    def finish(self):
        """Some faults must end the run by themselves. After any other, an endless run is cancelled as a user would."""
        run, hits = self.run, {(fault.party, fault.what) for fault in self.faults if fault.hit}
        is_harmless = all(fault.is_harmless for fault in self.faults)
        if self.endless and not any(fault.is_fatal for fault in self.faults):
            until(lambda: "started" in run.stdout or self.is_over(), explain=lambda: run.stderr)
            has_ended = is_harmless and self.is_over() and not self.has_lost_shims()
            assert not has_ended, f"a harmless fault has ended the run\n{run.stderr}"
            if not self.is_over() and ("runner", "TERM") not in hits:
                run.signal("TERM")
        parties = {party for party, what in hits if what != "STOP"}
        is_unwatched = any(parties & watched and parties & watcher for watched, watcher in LAST_WATCHERS)
        is_orphaned = "runner" in parties and bool(parties & {"ssh", "agent"})  # perhaps before there was a session
        code = self.judge(run, may_need_cleanup=self.has_own_disk or is_unwatched, orphaned=is_orphaned)
        expected = 143 if self.endless else self.code
        is_as_expected = code == expected or self.has_lost_shims()
        assert is_as_expected or not is_harmless, f"exit {code} in place of {expected}\n{run.stderr}"
        if self.has_own_disk:  # which cannot be seen from outside
            until(lambda: not self.cluster.sh("aicrun cleanup --orphans >&2; ls state/worktrees || true"))
            self.cluster.sh("umount -l state", "root")
        return code


def random_trial(cluster, seed):
    """One fault may take the other's victim away, so in the end one hit is enough."""
    for sure in (False, True):
        trial = RandomTrial(cluster, seed, sure=sure)
        try:
            trial.strike()
            code = trial.finish()
        except AssertionError as error:
            raise AssertionError(f"{' + '.join(map(str, trial.faults))}: {error}") from error
        hits = [fault.hit for fault in trial.faults]
        if all(hits) or (sure and any(hits)):
            return f"{' + '.join(map(str, trial.faults))}, exit {code}"
    raise AssertionError(f"{' + '.join(map(str, trial.faults))} hit nobody")


def write_ahead_trial(cluster, number):
    """None once `number` is past the run's last write."""
    trial = Trial(cluster, 0)
    subprocess.run(
        ["cc", "-shared", "-fPIC", RIG.with_name("kill-at.c"), "-o", cluster.path("kill-at.so"), "-ldl"], check=True
    )
    preload = f"LD_PRELOAD={cluster.cwd}/kill-at.so KILL_LOG={cluster.cwd}/writes KILL_AT={number}"
    run = cluster.spawn(f"{preload} exec aicrun submit {trial.arguments}")
    code = trial.judge(run, may_need_cleanup=False, orphaned=True)  # the client may die before there is a session
    writes = cluster.read("writes").split()
    return f"killed after {writes[number - 1].partition('/state/')[2]}, exit {code}" if number <= len(writes) else None


def run_trials(trial, numbers):
    """Run trials on a cluster of its own until the numbers or the writes run out, and return how many have failed."""
    cluster, violations = Cluster(), 0
    try:
        for number in numbers:
            try:
                if (outcome := trial(cluster, number)) is None:
                    break
            except AssertionError as error:
                violations += 1
                outcome = f"VIOLATION {error}"
                cluster.reset()
            print(f"{number} {outcome}\n", end="", flush=True)
    finally:
        cluster.down()
    return violations


def main(first, count=1000):
    workers = int(os.environ.get("WORKERS", 1))
    trial, numbers = (
        (write_ahead_trial, range(1, 1000))
        if first == "writes"
        else (random_trial, range(int(first), int(first) + int(count)))
    )
    with ProcessPoolExecutor(workers) as pool:  # processes, so that Ctrl-C reaches each and its cluster goes
        violations = sum(pool.map(run_trials, [trial] * workers, [numbers[n::workers] for n in range(workers)]))
    print(f"{violations} violations")
    return bool(violations)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
