"""The two emulated machines, from Python."""

import compileall
import contextlib
import io
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from aicrun import packing
from tests.waiting import until

VM = Path(__file__).with_name("vm")
SLOW = 300  # only keeps a failure from hanging
# As a site would install it, on each machine's own disk.
LAUNCHER = "#!/usr/bin/python3\nimport sys\nsys.path.append('/opt/aicrun')\nfrom aicrun.__main__ import main\nmain()\n"


class Machines:
    """With VM_DIR set, the machines that are up there are used and left up."""

    def __init__(self):
        self.borrowed = "VM_DIR" in os.environ
        self.scratch = Path(tempfile.mkdtemp(prefix="aicrun-vm-"))
        self.dir = Path(os.environ.get("VM_DIR") or self.scratch / "vm")
        self.env = os.environ | {"VM_DIR": str(self.dir)}
        self._numbers, self._spawned, self._undo, self._options = itertools.count(), [], contextlib.ExitStack(), None
        self.cwd = "/"

    def __enter__(self):
        try:
            if not self.borrowed:
                subprocess.run([VM, "up"], env=self.env, check=True)
            self._install()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if not self.borrowed:
            subprocess.run([VM, "down"], env=self.env, check=True)
        shutil.rmtree(self.scratch)

    def _install(self):
        folder = self.scratch / "aicrun"
        zipfile.ZipFile(io.BytesIO(packing.for_sending())).extractall(folder)
        compileall.compile_dir(folder, quiet=2, ddir="/opt/aicrun")
        archive = subprocess.run(["tar", "-cC", self.scratch, "aicrun"], capture_output=True, check=True).stdout
        script = f"""
            rm -rf /opt/aicrun; tar -xC /opt --warning=no-timestamp
            printf %s {shlex.quote(LAUNCHER)} >/usr/local/bin/aicrun; chmod 755 /usr/local/bin/aicrun
        """
        for host in ("head", "node1"):
            subprocess.run(self.argv(script, f"root@{host}"), env=self.env, input=archive, check=True)

    def mount(self, options):
        if options != self._options:
            self.cwd, self._options = "/", options
            self.on_both(f"umount -l /home; mount -t nfs -o nosharecache,{options} head:/srv/home /home")

    def fresh(self):
        """A new working directory and state directory."""
        self.cwd = "/"
        self.cwd = self.sh("folder=$(mktemp -d ~/t.XXXXXX); chmod 755 $folder; echo $folder").strip()

    def argv(self, script, who):
        user, _, host = who.partition("@")
        return [
            VM,
            "enter",
            "-u",
            user,
            "-n",
            host,
            "--",
            "bash",
            "-c",
            self._placed(script) if user == "ci" else script,
        ]

    def _placed(self, script):
        return f"cd {self.cwd}; export AICRUN_STATE_DIR={self.cwd}/state; {script}"

    def run(self, script, who="ci@head"):
        return self._run(self.argv(script, who))

    def login(self, script):
        """In a login of its own, which ends with the script."""
        return self._run(["ssh", "-F", self.dir / "ssh_config", "ci@head", self._placed(script)])

    def _run(self, argv):
        return subprocess.run(argv, env=self.env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=900)

    def sh(self, script, who="ci@head"):
        done = self.run(script, who)
        assert done.returncode == 0, f"{script}\nexit {done.returncode}\n{done.stdout}{done.stderr}"
        return done.stdout

    def on_both(self, script):
        for host in ("head", "node1"):
            self.sh(script, f"root@{host}")

    def spawn(self, script, who="ci@head"):
        return self._spawn(self.argv(script, who), self.env)

    def from_runner(self, *arguments):
        """aicrun on this machine, which reaches nothing but the emulated head node."""
        settings = {"HOST": "ci@head", "SSH_CONFIG": self.dir / "ssh_config", "STATE_DIR": f"{self.cwd}/state"}
        env = os.environ | {f"AICRUN_{name}": str(value) for name, value in settings.items()}
        return self._spawn([sys.executable, "-m", "aicrun", *arguments], env | {"XDG_CACHE_HOME": str(self.scratch)})

    def _spawn(self, argv, env):
        self._spawned.append(Spawned(argv, env, self.scratch / f"spawned{next(self._numbers)}"))
        return self._spawned[-1]

    def afterwards(self, script, who):
        self._undo.callback(self.sh, script, who)

    def repository(self, script):
        """A git repository whose test.sh is this script."""
        commit = "git -c user.name=test -c user.email=test@example.invalid commit -qm change"
        write = f"printf '#!/bin/sh -e\\n%s\\n' {shlex.quote(script)} >test.sh; chmod +x test.sh"
        self.sh(f"git init -qb main repo; cd repo; {write}; git add -A; {commit}")
        return f"{self.cwd}/repo"

    def jobs(self):
        return self.sh("squeue -h -o %A", "root@head").split()

    def processes(self, host, pattern="aicrun"):
        rows = self.sh("ps -u ci -ww -o pid=,args= || true", f"root@{host}").splitlines()
        return [int(row.split()[0]) for row in rows if re.search(pattern, row)]

    def leftovers(self):
        trees = self.cwd.replace("/home", "/srv/home", 1) + "/state/worktrees"
        found = {
            "jobs": self.jobs(),
            "containers": self.sh("docker ps -aq", "root@node1").split(),
            "processes": self.processes("head") + self.processes("node1"),
            "worktrees": self.sh(f"[ ! -d {trees} ] || ls -A {trees}", "root@head").split(),
        }
        return {kind: things for kind, things in found.items() if things}

    def assert_nothing_left(self):
        until(lambda: not self.leftovers(), SLOW, self.leftovers)

    def reboot_head(self):
        """Without a word to anything that runs there. The disk is synced, since it stands for the file server's."""
        self.sh("sync; setsid sh -c 'sleep 2; echo b >/proc/sysrq-trigger' >/dev/null 2>&1 &", "root@head")
        boot = "cat /proc/sys/kernel/random/boot_id"
        before = self.sh(boot, "root@head")
        for user in ("root", "ci"):
            self._run(["ssh", "-S", self.dir / f"{user}@head", "-O", "exit", "head"])
        login = ["ssh", "-F", self.dir / "ssh_config", "-oServerAliveInterval=10", "root@head", boot]
        until(lambda: self._run(login).stdout not in ("", before), 3 * SLOW)
        self.sh(f"/opt/vm/start head {self._options}", "root@head")

    def reset(self):
        self._undo.close()
        while self._spawned:
            self._spawned.pop().end()
        for host in ("head", "node1"):
            if pids := self.processes(host):
                self.run(f"kill -KILL {' '.join(map(str, pids))}", f"root@{host}")
        if jobs := self.jobs():
            self.sh(f"scancel {' '.join(jobs)}", "root@head")
        until(lambda: not self.jobs(), SLOW)


class Spawned:
    def __init__(self, argv, env, path):
        self.out, self.err = path.with_suffix(".out"), path.with_suffix(".err")
        with open(self.out, "wb") as out, open(self.err, "wb") as err:
            self.process = subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=err)

    @property
    def output(self):
        return self.out.read_text() + self.err.read_text()

    def await_output(self, pattern, timeout=SLOW):
        return until(lambda: re.search(pattern, self.output), timeout, lambda: self.output)

    def wait(self):
        until(lambda: self.process.poll() is not None, 2 * SLOW, lambda: self.output)
        return self.process.returncode

    def end(self):
        self.process.kill()
        self.process.wait()
