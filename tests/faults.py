"""The faults of `make chaos`. Each finds its victims in a live run, and says whether it hit."""

import random
import time

from tests.rig.cluster import Job

PROCESSES = {
    "runner": ("other", "bin/aicrun submit"),
    "ssh": ("other", "/ssh .* -T "),
    "agent": ("ci", "stdin.buffer"),
    "session": ("ci", "_session"),
    "exec": ("ci", "main.. _job"),
    "docker client": ("ci", "docker run --device"),
    "guard client": ("ci", "docker run --interactive"),
}
ALL = [(party, signal) for party in PROCESSES for signal in ("KILL", "STOP", "TERM")]
ALL += [("job", "scancel"), ("job", "scancel -f -s KILL")] * 2
ALL += [("controller", "restarts"), ("controller", "hangs"), ("engine", "hangs"), ("guard", "is removed")]
ALL += [("state", "is full"), ("state", "is denied"), ("state", "hangs"), ("record", "is damaged")]
ALL += [("shims", "are purged"), ("installation", "is deleted"), ("twin", "cleans up")]

# These need something to befall, and wait for the process that shows it to be there.
_WITNESSES = {"guard": "guard client", "shims": "exec", "installation": "exec", "record": "exec", "twin": "exec"}
_DAEMONS = {"controller": "slurmctld", "engine": "dockerd", "state": "bindfs"}
_DAMAGED = ["jobs/*", "worktree.json", "execs/*/progress.json", "execs/*/engines/*", "copied.json"]


class Fault:
    def __init__(self, cluster, party, what, seed):
        self.cluster, self.party, self.what, self.chance = cluster, party, what, random.Random(seed)
        self.hit = False

    def __str__(self):
        return f"{self.party} {self.what}{'' if self.hit else ' (missed)'}"

    @property
    def is_harmless(self):
        """Then the run has to end as it would have without it, unless it says that it has lost its shims."""
        own_trouble = self.party in ("guard", "guard client", "shims", "installation", "record", "twin", "engine")
        has_missed = not self.hit and self.party != "state"  # that one also bears on a run whose command is over
        return own_trouble or has_missed or (self.what == "STOP" and self.party in ("exec", "docker client"))

    @property
    def is_fatal(self):
        """Then the run has to end by itself."""
        return self.hit and (self.party == "job" or (self.party in ("runner", "docker client") and self.what == "KILL"))

    def victims(self):
        if self.party == "job":
            return self.cluster.jobs()
        user, pattern = PROCESSES.get(self.party) or PROCESSES[_WITNESSES.get(self.party, "session")]
        return sorted(pid for pid, line in self.cluster.processes(pattern, user).items() if not line.startswith("bash"))

    def strike(self, victims):
        if not victims:
            return
        if self.party in PROCESSES:
            self.hit = self._signal(self.chance.choice(victims))  # for exec: itself or its watchdog
        elif self.party == "job":
            self.cluster.run(f"until {self.what} {victims[0]} || ! squeue -h -j {victims[0]} | grep -q .; do :; done")
            self.hit = True
        else:
            self.hit = not self.cluster.path("finished").exists()
            self._outage() if self.party in _DAEMONS else self._mishap()

    def confirm(self, victims):
        """Once the controller answers again."""
        if self.party == "job" and self.hit:
            self.hit = Job(self.cluster, victims[0]).wait() != "COMPLETED"

    def _pause(self):
        time.sleep(self.chance.uniform(0.2, 4))

    def _signal(self, victim):
        hit = self.cluster.kill(self.what, victim)
        if self.what == "STOP":
            self._pause(), self.cluster.kill("CONT", victim)
        return hit

    def _outage(self):
        cluster = self.cluster
        if self.what == "hangs":
            cluster.freeze(_DAEMONS[self.party]), self._pause(), cluster.thaw(_DAEMONS[self.party])
        elif self.what == "restarts":
            cluster.stop_controller(), self._pause(), cluster.start_controller()
        else:
            cluster.run("cat /dev/zero >state/fill" if self.what == "is full" else "chmod 0 state", "root")
            self._pause()
            cluster.sh("chmod 755 state; rm -f state/fill", "root")

    def _mishap(self):
        cluster, state = self.cluster, self.cluster.state
        if self.party == "guard":
            guards = cluster.guards()
            self.hit = bool(guards) and cluster.run(f"docker rm -f {guards[0]}", "other").returncode == 0
        elif self.party == "shims":
            cluster.run(f"find {state}/shims -type f -delete")
        elif self.party == "installation":
            cluster.run(f"rm -f {state}/code/code-*")
        elif self.party == "record":
            self.hit = (
                cluster.run(f"ls {state}/runs/*/{self.chance.choice(_DAMAGED)} | xargs truncate -cs 9").returncode == 0
            )
        else:
            cluster.as_twin("aicrun cleanup --orphans")
