"""Whole workflows under act, with stand-ins for GitHub's git server and its usual actions.

A plain runner has the cluster's engine and GPUs. A remote one has neither, shares no files with the nodes, and reaches
them only over SSH.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.rig import git_server
from tests.rig.cluster import ROOT, TOOLS
from tests.waiting import until

needs_act = pytest.mark.skipif(not (TOOLS / "bin/act").exists(), reason="act is not installed")

GITHUB = Path(__file__).with_name("github")
REPOSITORIES, PORT, TOKEN = "/home/other/github", 8124, "token-of-the-run"
REMOTE_HOME = "/home/other"
STAND_INS = {
    "actions/checkout@v4": "always()",  # when its post step runs
    "actions/checkout@v6": "always()",
    "actions/cache@v4": "success()",
    "actions/upload-artifact@v4": None,
    "actions/download-artifact@v4": None,
    "actions/setup-python@v5": None,
    "rig/runner@v1": "always()",
}
FIRST_STEP = """
      - uses: rig/runner@v1
        with: {matrix: "${{ toJSON(matrix) }}"}"""
# Where it can have no terminal, act gives a step pipes, as GitHub does.
NO_TERMINALS = "mount -t tmpfs none /dev/pts"
SEPARATION = f"""
hostname runner
for folder in /home /tmp /var/tmp /dev/shm /dev/dri /sys/class/kfd /etc/slurm /etc/spur /run/munge; do
    [ ! -d $folder ] || mount -t tmpfs none $folder
done
for file in /dev/kfd /run/docker.sock; do mount --bind /dev/null $file; done
mkdir {REMOTE_HOME}; mount --no-canonicalize --bind . {REMOTE_HOME}; cd {REMOTE_HOME}
"""


def start_github(cluster):
    """Serve the repositories of team/ to the runners and the nodes, and give them all a `python`."""
    if not cluster.path(REPOSITORIES).exists():
        shutil.copytree(GITHUB / "app", cluster.path(f"{REPOSITORIES}/team/app"))
        for script in (GITHUB / "repositories.sh", git_server.__file__):
            shutil.copy(script, cluster.path(REPOSITORIES))
        cluster.sh(f"chown -R other: {REPOSITORIES}", "root")
        cluster.sh(f"cd {REPOSITORIES}; ./repositories.sh", "other")
    cluster.path("/run/rig/bin/python").symlink_to("/usr/bin/python3")
    cluster.afterwards(f"rm -rf /run/rig/bin/python {REMOTE_HOME}/work")
    server = f"git_server.GitServer({REPOSITORIES!r}, {TOKEN!r}, {PORT})"
    serve = f"import git_server; server = {server}; print('listening'); server.serve_forever()"
    cluster.spawn(f'cd {REPOSITORIES}; exec python3 -uc "{serve}"', "other").await_output("listening")


class Act:
    """One run of a workflow, for a push to a branch of team/app."""

    def __init__(self, cluster, workflow, *, remote, branch="feature", transport="openssh"):
        self.cluster = cluster
        name = "remote" if remote else "plain"
        self.home = cluster.path(name)  # as seen from here
        self._install(re.sub(r"(?m)^    steps:$", lambda steps: steps[0] + FIRST_STEP, workflow))
        cluster.write(f"{name}/start", "\n".join([NO_TERMINALS, SEPARATION * remote, self._command(branch, transport)]))
        self.process = cluster.spawn(
            f"cd {name}; cp -a /home/other/.{{ssh,docker}} .; chown -hR other: .; exec unshare --mount --uts sh -e start",
            "root",
        )

    def _install(self, workflow):
        for folder in ("artifacts", "caches", "workspaces", "temps", "project"):
            (self.home / folder).mkdir(parents=True)
        (self.home / "project/workflow.yml").write_text(workflow)
        ours = self.home / "actions/OWNER/aicrun@main"
        shutil.copytree(ROOT / "scripts", ours / "scripts")
        shutil.copy(ROOT / "action.yml", ours)
        (self.home / "actions/team/probe@v1").mkdir(parents=True)
        shutil.copy(GITHUB / "actions/probe.yml", self.home / "actions/team/probe@v1/action.yml")
        for name, post in STAND_INS.items():
            folder = self.home / "actions" / name
            folder.mkdir(parents=True)
            shutil.copy(GITHUB / "actions/action.js", folder)
            shutil.copy(GITHUB / f"actions/{folder.name.partition('@')[0]}.sh", folder / "action.sh")
            runs = {"using": "node20", "main": "action.js"} | ({"post": "action.js", "post-if": post} if post else {})
            inputs = {"token": {"default": "${{ github.token }}"}}
            (folder / "action.yml").write_text(json.dumps({"name": name, "inputs": inputs, "runs": runs}))

    def _command(self, branch, transport):
        commit = self.cluster.read(f"{REPOSITORIES}/team/app/.git/refs/heads/{branch}").strip()
        push = f"GITHUB_REPOSITORY=team/app GITHUB_REF=refs/heads/{branch} SHA_REF={commit}"
        actions = [path.relative_to(self.home / "actions") for path in self.home.glob("actions/*/*")]
        words = [
            "exec setpriv --reuid other --regid other --init-groups env -u XDG_RUNTIME_DIR",
            "HOME=$PWD USER=other LOGNAME=other",
            f"AICRUN_STATE_DIR={self.cluster.state} AICRUN_TRANSPORT={transport} AICRUN_GRACE=1",
            "ACT_DISABLE_VERSION_CHECK=1 act --json -C project -W workflow.yml -P self-hosted=-self-hosted",
            "--no-skip-checkout --no-cache-server --container-daemon-socket - --action-cache-path $PWD/work",
            f"--var HEAD_NODE=head --secret GITHUB_TOKEN={TOKEN} --secret HF_TOKEN=hf_swordfish",
            *(f"--env {setting}" for setting in [*push.split(), f"GITHUB_SERVER_URL=http://127.0.0.1:{PORT}"]),
            *(f"--local-repository {name}=$PWD/actions/{name}" for name in actions),
        ]
        return " ".join(words)

    @property
    def events(self):
        """What act has logged so far."""
        return [json.loads(line) for line in self.process.stdout.split("\n")[:-1] if line.startswith("{")]

    @property
    def folders(self):
        """The workspace and RUNNER_TEMP of each job, as the runner names them."""
        return {job: folders for job, *folders in map(str.split, (self.home / "folders").read_text().splitlines())}

    @property
    def log(self):
        lines = [f"[{event.get('job', '').strip()}] {event['msg'].rstrip()}\n" for event in self.events]
        return "".join(line for line in lines if "LocalRepositoryCache" not in line) + self.process.stderr

    def await_output(self, pattern):
        """Wait for a line that a step prints."""

        def printed():
            return any(event.get("raw_output") and re.search(pattern, event["msg"]) for event in self.events)

        until(printed, explain=lambda: self.log)

    def wait(self):
        until(lambda: self.process.process.poll() is not None, timeout=300, explain=lambda: self.log)
        return self.process.process.returncode

    def assert_nothing_left(self):
        """On either side. The engine would have made a folder for a bind that has kept the runner's path."""
        self.cluster.assert_nothing_left()
        until(lambda: not self.cluster.processes("aicrun (alloc|step)|^ssh|/ssh |rsync", "other"))
        assert not self.cluster.path(f"{REMOTE_HOME}/work").exists()
