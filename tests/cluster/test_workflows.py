"""Whole CI jobs: what ends an allocation from the runner's side, a step's context, and a runner inside a job."""

import json

import pytest

from tests.leaks import files_holding
from tests.rig.act import needs_act
from tests.rig.cluster import GATE, GPU_FLAGS, ROOT, seen
from tests.rig.runner import GITHUB, Runner, assignments, kill_orphans
from tests.variants import thorough
from tests.waiting import until


def assert_nothing_left_on_either_side(cluster):
    cluster.assert_nothing_left()
    until(lambda: not cluster.processes("aicrun (alloc|step)|^ssh|/ssh ", "other"))


def job(cluster, steps, **variables):
    """A worker that runs these steps as GitHub does, and then waits between two steps until the test goes on."""
    env = assignments(GITHUB | variables)
    for number, step in enumerate(steps):
        cluster.write(f"step{number}.sh", step)
    lines = [f"env $(cat saved) {env} GITHUB_ENV=saved bash -e step{number}.sh" for number in range(len(steps))]
    return Runner(cluster).spawn("\n".join(["set -e; : >saved", *lines, "echo between", GATE]))


@pytest.mark.parametrize("end", ["worker", thorough("orphans"), thorough("runner")])
def test_the_lease_holds_between_steps_until_the_ci_job_or_the_runner_is_gone(cluster, end):
    server = "aicrun step -- docker run -d rig/busybox sleep 300"
    worker = job(cluster, ["aicrun alloc --host head --lease 6 --grace 1", server])
    worker.await_output("between")
    [run] = cluster.path(f"{cluster.state}/runs").iterdir()
    pulses = set()
    until(lambda: pulses.add((run / "pulse").read_text()) or len(pulses) > 8)
    assert not (run / "cancel.json").exists()
    if end == "worker":
        cluster.write("go", "")
    elif end == "orphans":
        kill_orphans(cluster, "other")
    else:
        cluster.kill_at_once("aicrun alloc|/ssh ", "other")
    assert_nothing_left_on_either_side(cluster)
    assert ("from the runner" in cluster.sh(f"aicrun status {run.name}")) == (end == "runner")


INSIDE = """
cat "$GITHUB_EVENT_PATH"; echo "$PWD" "$GITHUB_WORKSPACE" WORKSPACE/sub "$WANTED" >"$RUNNER_TEMP/x"; cat "$RUNNER_TEMP/x"
env | grep -E '^(GITHUB_JOB|OF_STEP|OF_RUNNER|NAMED_.|ACTIONS_RUNTIME_TOKEN)=' | sed 's/swordfis./hidden/' | sort
printf 'job=mine\\ntext<<E\\na\\n$(touch pwned)\\nE\\n' >>"$GITHUB_OUTPUT"; echo '# done' >>"$GITHUB_STEP_SUMMARY"
printf '%s\\n' "PLAIN=$OF_STEP" BASH_ENV=/steers >>"$GITHUB_ENV"; echo /added >>"$GITHUB_PATH"
echo started; until [ -e CWD/go ]; do sleep 0.05; done
"""


@pytest.mark.parametrize("way", ["step", "submit"])
def test_a_steps_context_travels_there_and_back_and_its_values_do_not_stay_on_file(cluster, way):
    workspace, runner = f"{cluster.cwd}/workspace", Runner(cluster)
    cluster.write("workspace/sub/file", "")
    cluster.write("event.json", "{}\n")
    cluster.write("inside", INSIDE.replace("WORKSPACE/", f"{workspace}/").replace("CWD", cluster.cwd))
    cluster.sh("touch outputs summary env path; chmod 666 outputs summary env path; mkdir -m 777 temp")
    variables = {f"GITHUB_{name}": f"{cluster.cwd}/{name.lower()}" for name in ("ENV", "PATH")}
    variables |= {"GITHUB_OUTPUT": f"{cluster.cwd}/outputs", "GITHUB_STEP_SUMMARY": f"{cluster.cwd}/summary"}
    variables |= {"GITHUB_WORKSPACE": workspace, "GITHUB_EVENT_PATH": f"{cluster.cwd}/event.json"}
    variables |= {"RUNNER_TEMP": f"{cluster.cwd}/temp", "ACTIONS_RUNTIME_TOKEN": "theirs", "WANTED": f"{workspace}/w"}
    flags = f"--host head --send {workspace}"
    line = {
        "step": f"aicrun step --in $(aicrun alloc {flags}) --env 'NAMED_*' {cluster.cwd}/inside",
        "submit": f"aicrun submit {flags} --ci-context --env 'NAMED_*' -- bash -ec \"$(cat {cluster.cwd}/inside)\"",
    }[way]
    cluster.write("secret", "swordfish")
    cluster.write("step.sh", f"cd workspace/sub; {line}")
    cluster.write("worker", f"OF_STEP=$(cat secret) {assignments(GITHUB | variables)} bash -e step.sh; echo ended $?")
    step = runner.spawn("OF_RUNNER=1 NAMED_A=2 exec bash worker")
    step.await_output("started\n")
    [tree] = cluster.sh(f"ls -d {cluster.state}/worktrees/*/*").split()
    assert (
        f"{{}}\n{tree}/sub {tree} {tree}/sub {tree}/w\nGITHUB_JOB=test\nNAMED_A=2\nOF_STEP=hidden\nstarted"
        in step.stdout
    )
    assert "swordfish" not in cluster.sh("ps -eww -o args; scontrol show job", "root")
    [holder] = files_holding("swordfish", cluster.path(cluster.state))
    assert "github_env-" in holder.name and "worktrees" in holder.parts  # the command has written it there
    cluster.write("go", "")
    step.await_output("ended 0")
    assert "job=mine\ntext<<E\na\n$(touch pwned)\nE\n" in cluster.read("outputs") and "# done" in cluster.read(
        "summary"
    )
    assert runner.outputs()["job"] == "mine" and "/added" not in cluster.read("path")
    assert cluster.read("env").endswith("PLAIN=swordfish\nAICRUN_HELD_BASH_ENV=/steers\nAICRUN_ADDED_PATH=/added\n")
    assert_nothing_left_on_either_side(cluster)
    assert files_holding("swordfish", cluster.path(cluster.state)) == []


@pytest.mark.thorough
def test_a_workspace_is_never_the_home_directory_and_may_be_made_anew(cluster):
    cluster.sh("mkdir -m 777 workspace")
    cluster.write("anew", '[ -z "$(ls -A)" ]; rmdir $GITHUB_WORKSPACE; mkdir $GITHUB_WORKSPACE')
    cluster.write("late", "exec > >(sleep 0.5; cat); pwd; head -c 2000000 /dev/zero >>$GITHUB_OUTPUT")
    steps = ["aicrun alloc --host head", "cd workspace; aicrun step ../anew; aicrun step ../late || echo code $?"]
    worker = job(cluster, steps, GITHUB_WORKSPACE="$PWD/workspace")
    worker.await_output("/worktrees/.*/.*\ncode 125\nbetween")
    assert "written to GITHUB_OUTPUT is lost" in worker.stderr


@pytest.mark.thorough
def test_submit_finds_its_script_in_the_steps_working_directory(cluster):
    cluster.write("workspace/test.sh", "#!/bin/sh\nexit 0")
    cluster.write("workspace/sub/test.sh", "#!/bin/sh\n#SBATCH --gpus 1\nexit $((2 + AICRUN_GPU_COUNT))")
    submit = "aicrun submit --host head --ci-context --send {} -- ./test.sh || echo code $?"
    worker = job(
        cluster, [f"cd workspace/sub; {submit.format(sent)}" for sent in ("..", ".")], GITHUB_WORKSPACE="$PWD/workspace"
    )
    worker.await_output("code 3\ncode 125\nbetween")
    assert "the working directory is not in the job" in worker.stderr


def test_what_a_step_sets_for_later_ones_reaches_them(cluster):
    sets = "mkdir -p build/bin; echo $PWD/build/bin >>$GITHUB_PATH; echo PYTHONPATH=/mine >>$GITHUB_ENV"
    cluster.write("sets", f"{sets}; echo 'echo tool $PYTHONPATH $PWD' >build/bin/tool; chmod +x build/bin/tool")
    cluster.sh("mkdir -m 777 workspace")
    steps = ["aicrun alloc --host head --send workspace", "cd workspace; GITHUB_ENV=../saved aicrun step ../sets"]
    worker = job(
        cluster, [*steps, "cd workspace/build; aicrun step -- tool"], GITHUB_WORKSPACE="$PWD/workspace", GITHUB_PATH="p"
    )
    worker.await_output("tool /mine .*/build\nbetween")


GITHUB_API = """
import http.server, json, sys
class Api(http.server.BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        print(json.dumps([self.command, self.path, self.headers["Authorization"], json.loads(body or "null")]), flush=True)
        self.send_response(201 if body else 404)
        self.end_headers()
        self.wfile.write(b'{"runner": {"id": 23}, "encoded_jit_config": "just-in-time"}')
    do_POST = do_DELETE = answer
server = http.server.HTTPServer(("127.0.0.1", 8123), Api)
print("listening", file=sys.stderr, flush=True)
server.serve_forever()
"""
UNEDITED = f"""
on: push
jobs:
  test:
    runs-on: gpu
    container: {{image: rig/rocm, options: {GPU_FLAGS}}}
    steps:
      - run: hsa-agents; sleep 300
        shell: sh
"""


@needs_act
def test_an_ephemeral_runner_fences_a_workflow_that_knows_nothing_of_aicrun(cluster):
    """act and a few lines stand in for GitHub's runner and API."""
    cluster.neighbour(container=True)
    start = f"""
        #!/bin/sh -e
        [ "$ACTIONS_RUNNER_INPUT_JITCONFIG" = just-in-time ] && ! env | grep admin-token
        docker run -d {GPU_FLAGS} -v $PWD:/work rig/rocm sh -c 'mkdir /work/roots; touch /work/roots/file; sleep 300'
        exec act -W workflow.yml --pull=false --no-cache-server -P gpu=rig/rocm
    """
    for name, content in {"run.sh": start, "workflow.yml": UNEDITED}.items():
        cluster.write(f"dist/{name}", content)
    cluster.write("token", "admin-token\n")
    cluster.write("api.py", GITHUB_API)
    cluster.write("ephemeral.py", (ROOT / "scripts/runners/ephemeral.py").read_text())
    api = cluster.spawn("exec python3 api.py", "other")
    api.await_output("listening")
    flags = "--api http://127.0.0.1:8123 --scope orgs/team --token-file token --runner dist"
    runner = cluster.spawn(f"exec ./ephemeral.py {flags} -- --gpus 2 -w node1 --grace 1")
    until(lambda: len(seen(runner.stdout.replace("| ", "\n"))) >= 2, explain=lambda: runner.stdout + runner.stderr)
    runner.signal("TERM")
    assert runner.wait() == 143 and seen(runner.stdout.replace("| ", "\n")) == cluster.gpus(3, 2)
    made, removed = map(json.loads, api.stdout.splitlines())
    assert made[:3] == ["POST", "/orgs/team/actions/runners/generate-jitconfig", "Bearer admin-token"]
    assert made[3]["labels"] == ["self-hosted", "gpu"] and removed[:2] == ["DELETE", "/orgs/team/actions/runners/23"]
    cluster.assert_nothing_left()
