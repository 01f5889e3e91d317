"""The test cluster, from Python."""

import compileall
import contextlib
import http.client
import itertools
import json
import os
import re
import shlex
import socket
import subprocess
import sysconfig
import tempfile
import textwrap
import time
import urllib.parse
from pathlib import Path

from aicrun import installation
from tests.rig import topologies
from tests.waiting import until

RIG = Path(__file__).with_name("rig")
ROOT = RIG.parents[2]
# The rig's users may be unable to reach the checkout, so they find aicrun and its dependencies here.
SOURCE, SITE = "/run/rig/src", "/run/rig/site"
TOOLS = Path(os.environ.get("RIG_TOOLS", "/opt/aicrun-tools"))
STUBBORN = "sh -c 'trap \"\" TERM INT; echo started; while :; do sleep 1; done'"
GATE = "until [ -e go ]; do sleep 0.05; done"
EXEC_AND_WATCHDOG = r"^\S*python.*aicrun exec "
GPU_FLAGS = "--device /dev/kfd --device /dev/dri"


class Unavailable(Exception):
    pass


def seen(output):
    """The render nodes in what hsa-agents printed."""
    return re.findall(r"(?m)(?<=^- )renderD\d+|(?<=\d )renderD\d+(?= \w{4}:)", output)


class Cluster:
    """Traits are the rig's settings in lower case, without RIG_."""

    def __init__(self, topology="shuffled", **traits):
        if os.geteuid():
            raise Unavailable("the test cluster needs root")
        self.topology, self.traits = topology, traits
        self.base = Path(tempfile.mkdtemp(prefix="aicrun-rig-", dir="/tmp"))
        self.base.chmod(0o755)
        self.dir = self.base / "rig"
        (self.base / "topology.json").write_text(json.dumps(topologies.load(topology)))
        settings = {"dir": self.dir, "topology": self.base / "topology.json", "site": sysconfig.get_path("purelib")}
        self._env = os.environ | {f"RIG_{name.upper()}": str(value) for name, value in (settings | traits).items()}
        self._numbers, self._spawned, self._undo = itertools.count(), [], contextlib.ExitStack()
        compileall.compile_dir(ROOT / "aicrun", quiet=2)  # the rig's users cannot write there
        started = subprocess.run([RIG, "up"], env=self._env, capture_output=True, text=True)
        if started.returncode:
            self.down()
            raise Unavailable(f"the test cluster cannot start: {started.stderr.strip()}")
        self.judged_by_rocr = (self.dir / "rocm/oracle/libexec").exists()
        self.new_docker = (self.dir / "run/rig/bin/dockerd").is_symlink()
        self.fresh()

    def down(self):
        subprocess.run([RIG, "down"], env=self._env, check=True)
        (self.base / "topology.json").unlink()
        self.base.rmdir()

    def fresh(self, keep_neighbours=False):
        """A new working directory and state directory."""
        self.cwd = f"/home/ci/t{next(self._numbers)}"
        self.state = f"{self.cwd}/state"
        self.path(self.cwd).mkdir()
        self.path(self.cwd).chmod(0o777)
        os.chown(self.path(self.cwd), 4242, 4242)
        self.neighbours = self.neighbours if keep_neighbours else []

    def keep_state_on_nfs(self):
        self.state = f"/home/nfs/{os.path.basename(self.cwd)}"

    def warm_up(self):
        """Put aicrun's copy of itself in the state directory, as an earlier run would have. Packing it takes a while."""
        if not self.path("/home/ci/warm").exists():
            pack = f"import pathlib, {installation.__name__} as it; it.ensure_copy(pathlib.Path('/home/ci/warm'))"
            self.sh(f'/run/rig/venv/bin/python -c "{pack}"')
        subprocess.run(["cp", "-aT", self.path("/home/ci/warm"), self.path(self.state)], check=True)

    def path(self, inside):
        """A file of the rig, as seen from here."""
        inside = os.path.join(self.cwd, inside)
        for share in ("shared", "nfs"):
            if inside.startswith(f"/home/{share}"):
                return self.dir / f"{share}-backing" / inside.removeprefix(f"/home/{share}").lstrip("/")
        return self.dir / inside.lstrip("/")

    def write(self, name, content, mode=0o755):
        path = self.path(name)
        for folder in reversed([folder for folder in path.parents if not folder.exists()]):
            folder.mkdir()
            os.chown(folder, 4242, 4242)
        path.write_text(textwrap.dedent(content).lstrip("\n"))
        path.chmod(mode)
        os.chown(path, 4242, 4242)
        return os.path.join(self.cwd, name)

    def read(self, name):
        path = self.path(name)
        return path.read_text(errors="replace") if path.exists() else ""

    def argv(self, script, user="ci"):
        """`user` may be ci@login2."""
        user, _, host = user.partition("@")
        enter = [str(RIG), "enter", "-u", user, *(["-2"] if host == "login2" else [])]
        state = f"export AICRUN_STATE_DIR={self.state}; " * (user == "ci")
        return [*enter, "--", "bash", "-c", f"cd {self.cwd}; {state}{textwrap.dedent(script)}"]

    def run(self, script, user="ci", **options):
        options = {"stdin": subprocess.DEVNULL, "text": True, "timeout": 150} | options
        return subprocess.run(self.argv(script, user), env=self._env, capture_output=True, **options)

    def sh(self, script, user="ci"):
        done = self.run(script, user)
        assert done.returncode == 0, f"{script}\nexit {done.returncode}\n{done.stdout}{done.stderr}"
        return done.stdout

    def json(self, script, user="ci"):
        return json.loads(self.sh(script, user))

    def spawn(self, script, user="ci"):
        """In the background. The script's first process keeps its pid, so it should `exec` what is to be signalled."""
        spawned = Spawned(self, f"spawned{next(self._numbers)}")
        with open(self.path(f"{spawned.name}.out"), "wb") as out, open(self.path(f"{spawned.name}.err"), "wb") as err:
            argv = self.argv(f"echo $$ >{spawned.name}.pid\n{textwrap.dedent(script)}", user)
            # nsenter would stop along with its child, and for good, so a shell stands between them.
            argv[argv.index("bash") : argv.index("bash")] = [
                "sh",
                "-c",
                'exec 3>&2 2>&-; (exec setsid "$@" 2>&3 3>&-); exit $?',
                "sh",
            ]
            spawned.process = subprocess.Popen(argv, env=self._env, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        self._spawned.append(spawned)
        return spawned

    def sbatch(self, script, options="", user="ci"):
        name = self.write(f"job{next(self._numbers)}.sh", "#!/bin/bash\n" + textwrap.dedent(script))
        return Job(
            self,
            self.sh(
                f"sbatch --parsable -o {self.cwd}/job-%j.out -e {self.cwd}/job-%j.out --open-mode=append {options} {name}",
                user,
            ).strip(),
        )

    def in_job(self, script, options="--gres=gpu:2 -w node1"):
        """The output of a batch script that must succeed."""
        job = self.sbatch(f"set -e\n{textwrap.dedent(script)}", options)
        assert job.wait() == "COMPLETED", job.output
        return job.output

    def neighbour(self, gpus=3, container=False, node="node1"):
        """Another user's job on the first GPUs, so that ours do not start at 0."""
        command = f"aicrun exec -- docker run --rm --name neighbour rig/busybox {STUBBORN}"
        job = self.sbatch(
            f"exec {command}" if container else "echo started; exec sleep 3000", f"--gres=gpu:{gpus} -w {node}", "other"
        )
        job.await_output("started")
        self.neighbours.append((job, container))
        return job

    def gpus(self, first, count):
        """The render nodes of these scheduler ids, in the order that ROCr counts them."""
        order = self.traits.get("gres_order", "pci")
        ids = topologies.render_nodes(self.topology, "kfd" if order == "kfd" else "pci")
        if order[0].isdigit():
            ids = [f"renderD{minor}" for minor in order.split()]
        return [name for name in topologies.render_nodes(self.topology) if name in ids[first : first + count]]

    def wrap(self, program, body):
        """Put a script before a real program, to inject a fault. It finds the real one in $real."""
        real = self.sh(f"command -v {program}").strip()
        self.write(f"bin/{program}", f'#!/bin/bash\nreal={real}\n{textwrap.dedent(body)}\nexec $real "$@"\n')
        return f"PATH={self.cwd}/bin:$PATH"

    def change(self, path, content):
        """Change or add a file of the rig's own /sys or /etc, until the test ends."""
        kept = self.run(f"cat {path}", "root")
        undo = f"printf %s {shlex.quote(kept.stdout)} >{path}" if kept.returncode == 0 else f"rm -f {path}"
        self.afterwards(undo)
        self.sh(f"mkdir -p $(dirname {path}); printf '%s\\n' {shlex.quote(str(content))} >{path}", "root")

    def afterwards(self, script):
        self._undo.callback(self.sh, script, "root")

    def let_beats_age(self):
        """As if everything that keeps a heartbeat had been silent for a long time."""
        for beat in self.path(self.state).rglob("*beat"):
            os.utime(beat, (0, 0))

    def stop_controller(self):
        self.sh("pid=$(cat /run/slurmctld.pid); kill $pid; while kill -0 $pid 2>/dev/null; do sleep 0.05; done", "root")
        self._undo.callback(self.start_controller)

    def start_controller(self):
        self.sh("ss -Hltn 'sport = :6817' | grep -q . || slurmctld </dev/null >/dev/null 2>&1", "root")
        until(lambda: self.run("squeue").returncode == 0)

    def freeze(self, daemon):
        """It hangs until `thaw`, or until the test ends."""
        pid = min(self.processes(rf"^(\S*/)?{daemon}\b", "root"))
        self._undo.callback(self.kill, "CONT", pid)
        self.kill("STOP", pid)

    def thaw(self, daemon):
        self.kill("CONT", *self.processes(rf"^(\S*/)?{daemon}\b", "root"))

    def restart_engine(self):
        """As with live-restore: the containers go on, and every client loses its connection."""
        [(pid, line)] = self.processes("^dockerd ", "root").items()
        self.kill("KILL", pid)
        until(lambda: not self.kill(0, pid))
        self.sh(f"setsid {line.replace(' --live-restore', '')} --live-restore </dev/null >/dev/null 2>&1 &", "root")
        until(lambda: self.run("docker ps", "root").returncode == 0)

    def mount(self, name, options="size=32m"):
        """A small disk of its own, until the test ends."""
        self.sh(f"mkdir -p {name}; mount -t tmpfs -o {options},uid=4242,gid=4242,mode=755 none {name}", "root")
        self.afterwards(f"umount -l {self.cwd}/{name} || true")

    def _docker(self, path, *labels):
        """Return a listing from the engine's API, which costs a tenth of what starting the client does."""
        query = urllib.parse.urlencode({"all": 1, "filters": json.dumps({"label": labels} if labels else {})})

        def ask():
            with contextlib.closing(http.client.HTTPConnection("docker")) as link:
                link.sock = socket.socket(socket.AF_UNIX)
                link.sock.settimeout(150)
                link.sock.connect(str(self.dir / "run/docker.sock"))
                link.request("GET", f"{path}?{query}")
                answer = link.getresponse()
                body = answer.read()
            assert answer.status in (200, 404), body  # 404 means that an image is just being removed
            return answer.status == 200 and body

        return json.loads(until(ask))

    def _networks_and_volumes(self, *labels):
        listed = [*self._docker("/networks", *labels), *(self._docker("/volumes", *labels)["Volumes"] or ())]
        return [thing["Name"] for thing in listed if thing["Name"] not in ("host", "none")]

    def _has_other_images(self):
        names = [name for image in self._docker("/images/json") for name in image["RepoTags"] or ["<none>"]]
        return any(not re.search("^rig/|/aicrun-guard:", name) for name in names)

    def guards(self):
        """The ids of those that run for `ci`."""
        return self.sh("docker ps -q --filter label=aicrun.guard --filter label=aicrun.user=ci", "root").split()

    def as_twin(self, command):
        """As `ci` on a second machine that has this one's name, and so another boot id."""
        self.write("boot_id", "00000000-0000-0000-0000-000000000000\n")
        mount = "mount --bind boot_id /proc/sys/kernel/random/boot_id"
        user = f"setpriv --reuid ci --regid ci --init-groups env HOME=/home/ci AICRUN_STATE_DIR={self.state}"
        return self.run(f"unshare --mount sh -c '{mount}; exec {user} {command}'", "root")

    def jobs(self, user="ci"):
        return self.sh(f"SQUEUE_ALL=1 squeue -h -u {user} -o %A").split()

    def containers(self):
        """All but the neighbour's and its guard."""
        listed = [found for found in self._docker("/containers/json") if found["Labels"].get("aicrun.user") != "other"]
        return [(found["Names"] or [found["Id"]])[0].lstrip("/") for found in listed]

    def processes(self, pattern="", user="ci"):
        """By pid. This lists only the rig's own PID namespace."""
        rows = (
            line.split(None, 2)
            for line in self.sh(f"ps -u {user} -ww -o pid=,stat=,args= || true", "root").splitlines()
        )
        live = {
            int(pid): args
            for pid, state, args in rows
            if state[0] != "Z" and "catatonit" not in args and not args.endswith("podman")
        }
        return {pid: args for pid, args in live.items() if re.search(pattern, args)}

    def kill(self, number, *pids):
        """Returns whether they were all there."""
        return self.run(f"kill -{number} {' '.join(map(str, pids))}", "root").returncode == 0

    def kill_at_once(self, pattern, user="ci"):
        """So that none of them sees another go."""
        pids = self.processes(pattern, user)
        assert self.kill("STOP", *pids) and self.kill("KILL", *pids)

    def leftovers(self):
        trees = [path.name for path in self.path(f"{self.state}/worktrees").glob("*")]
        found = {
            "jobs": self.jobs(),
            "containers": self.containers(),
            "processes": self.processes(),
            "worktrees": trees,
            "networks and volumes": self._networks_and_volumes("aicrun.user=ci"),
            "records": self.unfinished_records(),
        }
        return {kind: things for kind, things in found.items() if things}

    def unfinished_records(self):
        """The folders of those in the index, by the host that they were made on."""
        found = {}
        for pointer in self.path(f"{self.state}/live").glob("*/[!.]*"):
            with contextlib.suppress(FileNotFoundError):
                found.setdefault(pointer.parent.name, []).append(json.loads(pointer.read_text())["record"])
        return found

    def await_only_records(self):
        until(lambda: not self.processes() and set(self.leftovers()) <= {"records"}, explain=self.leftovers)

    def clean_up_on(self, host):
        enter = f"unshare --uts sh -c 'hostname {host}; exec \"$@\"' sh setpriv --reuid ci --regid ci --init-groups"
        self.sh(f"{enter} env HOME=/home/ci AICRUN_STATE_DIR={self.state} aicrun cleanup --orphans", "root")

    def assert_nothing_left(self, *, orphaned=False):
        """Where a whole job is killed, nobody closes a bare exec's record, and the next exec or cleanup must.

        A submit or run closes its own, unless the test has left it `unkept`.
        """
        self.await_only_records()
        unfinished = self.unfinished_records()
        for host, records in unfinished.items():
            for root in (f"{self.state}/runs/{record.partition('/')[0]}" for record in records):
                is_exec = json.loads(self.read(f"{root}/run.json"))["kind"] == "exec"
                assert orphaned or is_exec or '"left": ["' in self.read(f"{root}/closed.json"), self.leftovers()
            self.clean_up_on(host)
        until(lambda: not (unfinished and self.leftovers()), explain=self.leftovers)
        # A killed job's folder that was never used is left to the next exec on its node.
        folders = self.dir / "overlay/var/upper/tmp/aicrun-4242"
        until(
            lambda: not [*folders.glob("run-*/scratch/*"), *folders.glob("run-*/home/*")],
            explain=lambda: str(list(folders.glob("run-*"))),
        )
        for job, has_container in self.neighbours:
            assert job.state == "RUNNING"
            if has_container:
                assert self.sh("docker inspect -f '{{.State.Running}}' neighbour", "root").strip() == "true"

    def reset(self):
        """Whatever a test left, so that the next finds an idle cluster."""
        self._undo.close()
        self.run(
            """
            ids=$(squeue -h -o %A); [ -z "$ids" ] || scancel $ids
            ids=$(ps -u ci,other -o pid=,comm= | awk '$2 != "catatonit" && $2 !~ /^podman.pause/ {print $1}'); [ -z "$ids" ] || kill -KILL $ids
            rm -rf /home/{other,ci}/{.local/state,.cache/aicrun} /var/tmp/aicrun-424[23]/{run-*,caches,kept}
            [ ! -d /home/ci/.config ] || chown ci: /home/ci/.config
            """,
            "root",
        )
        self._empty_engine()
        while self._spawned:
            self._spawned.pop().process.wait(30)
        until(lambda: not self.sh("squeue -h -o %A", "root").strip() and not self._docker("/containers/json"))
        self.fresh()

    def _empty_engine(self):
        if containers := [found["Id"] for found in self._docker("/containers/json")]:
            self.run(f"docker rm -f {' '.join(containers)}", "root")
        if self._networks_and_volumes():
            self.run("docker network prune -f; docker volume ls -q | xargs -r docker volume rm", "root")
        if self._has_other_images():
            names = "docker images --format '{{.Repository}}:{{.Tag}}' | grep -Ev '^rig/|/aicrun-guard:|<none>'"
            self.run(f"{names} | xargs -r docker rmi; docker image prune -f", "root")

    def repository(self, files, name="repo"):
        """A git repository with one commit of these files. Returns its path and the commit."""
        for file, content in files.items():
            self.write(f"{name}/{file}", content)
        commit = "git -c user.name=test -c user.email=test@example.invalid commit -qm change"
        return f"{self.cwd}/{name}", self.sh(
            f"cd {name}; git init -qb main; git add -A; {commit}; git rev-parse HEAD"
        ).strip()


class Job:
    def __init__(self, cluster, job_id):
        self.cluster, self.id = cluster, job_id

    @property
    def output(self):
        return self.cluster.read(f"job-{self.id}.out")

    @property
    def state(self):
        return re.search(r"JobState=(\w+)", self.cluster.sh(f"scontrol show job {self.id}"))[1]

    def await_output(self, text):
        until(lambda: text in self.output, explain=lambda: self.output)
        return self

    def wait(self):
        """Return the state that it ends in. While a node holds its script, the controller is asked only now and then."""
        asked = time.monotonic()

        def final_state():
            nonlocal asked
            if any(self.cluster.dir.glob(f"slurm/node*/job{self.id:0>5}")) and time.monotonic() < asked + 2:
                return None
            asked, state = time.monotonic(), self.state
            return state not in ("PENDING", "RUNNING", "COMPLETING") and state

        return until(final_state, timeout=120, explain=lambda: self.output)


class Spawned:
    def __init__(self, cluster, name):
        self.cluster, self.name, self.process = cluster, name, None

    @property
    def pid(self):
        return int(until(lambda: self.cluster.read(f"{self.name}.pid").strip()))

    @property
    def stdout(self):
        return self.cluster.read(f"{self.name}.out")

    @property
    def stderr(self):
        return self.cluster.read(f"{self.name}.err")

    @property
    def key(self):
        return self.await_output(r"aicrun: run (\S+)\n")[1]

    @property
    def job(self):
        return self.await_output(r"submitted job (\d+)")[1]

    def await_output(self, pattern):
        return until(lambda: re.search(pattern, self.stdout + self.stderr), explain=lambda: self.stdout + self.stderr)

    def signal(self, name):
        self.cluster.kill(name, self.pid)

    def wait(self):
        until(lambda: self.process.poll() is not None, timeout=120, explain=lambda: self.stdout[-2000:] + self.stderr)
        return self.process.returncode
