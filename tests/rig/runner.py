"""The user `other` as a CI runner, which reaches ci@head over the real sshd."""

import shlex
from pathlib import Path

GITHUB = {
    "GITHUB_ACTIONS": "true",
    "GITHUB_REPOSITORY": "team/app",
    "GITHUB_RUN_ID": "77",
    "GITHUB_RUN_ATTEMPT": "1",
    "GITHUB_JOB": "test",
    "GITHUB_SERVER_URL": "https://github.example",
    "GITHUB_OUTPUT": "outputs",
    "GITHUB_STEP_SUMMARY": "summary",
    "RUNNER_TRACKING_ID": "leg-a",
    "RUNNER_TEMP": "$PWD",
}

GITLAB = {"CI_PIPELINE_ID": "5", "CI_JOB_ID": "9", "CI_PROJECT_PATH": "a/b"}
BUILDKITE = {"BUILDKITE_BUILD_NUMBER": "5", "BUILDKITE_JOB_ID": "9", "BUILDKITE_PIPELINE_SLUG": "b"}


def assignments(variables):
    return " ".join(f"{key}={value}" for key, value in variables.items())


def gitlab_stage(cluster, name, body, **variables):
    """The command line of one stage under GitLab's shell executor.

    Its shell starts without the job's variables and reads a script, in which a subshell exports them.
    """
    exported = f"export {assignments(GITLAB | variables)}\n{body}"
    cluster.write(
        f"{name}.sh", f"echo $$ >{name}.pid\n(trap exit TERM; eval {shlex.quote(exported)}) </dev/null\nexit 0\n"
    )
    return f"bash <{name}.sh"


def kill_orphans(cluster, user="ci"):
    """What GitHub's worker does as its job ends, here to the test cluster's processes."""
    entry = f"RUNNER_TRACKING_ID={GITHUB['RUNNER_TRACKING_ID']}"
    tracked = [pid for pid in cluster.processes(user=user) if _started_with(cluster, pid, entry)]
    cluster.kill("KILL", *tracked)


def _started_with(cluster, pid, entry):
    return cluster.run(f"grep -qzxF {entry} /proc/{pid}/environ", "root").returncode == 0


class Runner:
    def __init__(self, cluster, transport="openssh"):
        self.cluster = cluster
        self.settings = f"export AICRUN_TRANSPORT={transport} AICRUN_STATE_DIR={cluster.state}\n"

    def run(self, script, **options):
        return self.cluster.run(self.settings + script, "other", **options)

    def sh(self, script):
        return self.cluster.sh(self.settings + script, "other")

    def spawn(self, script):
        return self.cluster.spawn(self.settings + script, "other")

    def step(self, body, **variables):
        """As GitHub runs one: `bash -e FILE`, under a worker that does not have the job's variables."""
        name = f"step{len(list(self.cluster.path('.').glob('step*.sh')))}"
        self.cluster.write(f"{name}.sh", body)
        env = assignments(GITHUB | variables)
        step = self.spawn(f"{env} sh -c 'echo $$ >{name}.pid; exec bash -e {name}.sh'; echo step ended $?")
        step.entry = lambda: int(self.cluster.read(f"{name}.pid"))
        return step

    def proxy(self):
        """Sends this runner's connections through a relay that can be broken."""
        self.cluster.write("proxy.py", Path(__file__).with_name("proxy.py").read_text())
        self.cluster.write(
            "ssh_config", "Host head\n  User ci\n  Port 2222\n  HostName 127.0.0.1\n  HostKeyAlias head\n", mode=0o644
        )
        self.settings += f"export AICRUN_SSH_CONFIG={self.cluster.cwd}/ssh_config\n"
        relay = self.cluster.spawn("exec python3 proxy.py 2222", "other")
        relay.await_output("listening")
        return relay

    def outputs(self):
        return dict(line.split("=", 1) for line in self.cluster.read("outputs").splitlines() if "=" in line)
