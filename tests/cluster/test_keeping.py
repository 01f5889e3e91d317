"""What outlasts a command: --keep-containers and --keep-on-failure, and the shell that looks at it."""

import re

import pytest

from tests.rig.cluster import GATE, GPU_FLAGS, seen
from tests.rig.runner import Runner
from tests.variants import thorough
from tests.waiting import until

START = f"#!/bin/sh\ndocker run -d --name server {GPU_FLAGS} rig/rocm sleep 300\n"
# Types each line once the one before has been answered, into a terminal of 30 by 100 that later grows.
TYPIST = """
import fcntl, os, pty, struct, sys, termios
def resize(rows): fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, 100, 0, 0))
pid, master = pty.fork()
if pid == 0:
    sys.stdin.readline()
    os.execvp("sh", ["sh", "-c", "stty -g; " + sys.argv[1] + "; echo code $?; stty -g"])
resize(30)
os.write(master, b"\\n")
screen = b""
def expect(text):
    global screen
    while text.encode() not in screen:
        screen += (more := os.read(master, 4096))
        sys.stdout.buffer.write(more), sys.stdout.flush()
    screen = screen.partition(text.encode())[2]
for expected, keys in zip(sys.argv[2::2], sys.argv[3::2]):
    expect(expected)
    if "grown" in keys:
        resize(40)
    os.write(master, keys.encode().decode("unicode_escape").encode())
expect("code "), expect("\\n"), expect("\\n")
"""


@pytest.mark.parametrize("how", ["", thorough("srun")])
def test_keep_containers_lasts_until_the_job_ends_also_after_a_failure(cluster, how):
    cluster.neighbour(container=True)
    cluster.write("start", f"{START}exit 3")
    script = f"""
        {how} aicrun exec --keep-containers -- ./start; echo code $?
        {how} aicrun exec -- docker exec server hsa-agents; echo started; sleep 300
    """
    job = cluster.sbatch(script, "--gres=gpu:2 -w node1").await_output("started")
    assert "code 3" in job.output and seen(job.output) == cluster.gpus(3, 2) and "aicrun:" not in job.output
    cluster.sh(f"scancel --full --signal=KILL {job.id}")
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_keep_containers_lasts_until_the_login_session_ends(cluster):
    cluster.write("start", START)
    lines = "aicrun exec --grace 0 --keep-containers -- ./start; aicrun exec -- sh -c 'docker exec server echo started'"
    login = cluster.spawn(f"export AICRUN_SCHEDULER=local; {lines}; {GATE}")
    login.await_output("started")
    cluster.write("go", "")
    cluster.assert_nothing_left()


def test_exec_says_when_it_removes_a_container_that_still_runs(cluster):
    cluster.write("start", f"{START}docker run --name over rig/busybox true")
    output = cluster.in_job("aicrun exec --grace 0 -- ./start")
    assert "removing 1 container that the command has left running: server\n" in output
    assert "--keep-containers" in output


def test_a_failure_is_reported_at_once_and_kept_for_a_shell_over_ssh(cluster):
    cluster.neighbour()
    runner = Runner(cluster)
    cluster.write("tree/test.sh", f"{START}echo evidence >report; echo HIP out of memory; exit 7")
    flags = "--host head --gpus 2 -w node1 --grace 0 --send tree --collect report --lease 5 --keep-on-failure 10m"
    done = runner.run(f"aicrun submit {flags} -- ./test.sh")
    assert done.returncode == 7 and "ran out of GPU memory" in done.stderr and "out of memory" in done.stdout
    assert cluster.read("aicrun-results/report") == "evidence\n"
    shell, ending = re.findall(r"To .*: (aicrun .*)", done.stderr)
    assert cluster.json("aicrun status --json")["runs"][0]["state"] == "holding"

    cluster.write("typist.py", TYPIST)
    keys = r"""'$ ' 'cat report; hsa-agents; stty size; echo $((6*7)); sleep 300\n' 42 '\x03' '$ '"""
    keys += r""" 'until stty size | grep -q ^40; do sleep 0.1; done; : grown; exit 5\n'"""
    screen = runner.sh(f"python3 typist.py '{shell}' {keys}").replace("\r", "")
    assert "evidence" in screen and seen(screen) == cluster.gpus(3, 2) and "30 100" in screen and "code 5" in screen
    before, after = re.findall(r"(?m)^\w+(?::\w+){10,}$", screen)
    assert before == after
    assert seen(runner.sh(f"echo hsa-agents | {shell} --container server")) == cluster.gpus(3, 2)
    assert not list(cluster.path(cluster.state).glob("runs/*/steps/*/log"))

    runner.sh(ending)
    cluster.assert_nothing_left()
    assert cluster.json("aicrun status --json")["runs"][0]["verdict"]["code"] == 7


@pytest.mark.thorough
def test_a_kept_failure_ends_by_itself_and_a_pass_is_not_kept(cluster):
    cluster.write("test.sh", f"{START}exit $1")
    assert cluster.run("aicrun submit --gpus 1 --grace 0 --keep-on-failure 2 -- ./test.sh 7").returncode == 7
    cluster.assert_nothing_left()
    assert "kept" not in cluster.run("aicrun submit --gpus 1 --grace 0 --keep-on-failure 1h -- ./test.sh 0").stderr
    cluster.assert_nothing_left()
    assert [run["verdict"]["code"] for run in cluster.json("aicrun status --json")["runs"]] == [0, 7]


@pytest.mark.parametrize(
    "start", ["aicrun submit {} --", thorough("srun {} aicrun exec --"), thorough("aicrun run -- sbatch {} --wrap")]
)
def test_a_shell_enters_any_live_run_but_no_neighbours_container_and_ends_with_the_run(cluster, start):
    cluster.neighbour(container=True)
    cluster.write("work", f"#!/bin/sh\ntouch began; {GATE}")
    run = cluster.spawn(f"exec {start.format('--gres=gpu:2 -w node1')} ./work")
    until(cluster.path("began").exists)
    [key] = [path.name for path in cluster.path(f"{cluster.state}/runs").iterdir()]
    refused = cluster.run(f"aicrun shell {key} --container neighbour")
    assert refused.returncode == 125 and "belongs to job" in refused.stderr
    shell = cluster.spawn(f"exec aicrun shell {key} -- sh -c 'hsa-agents; echo started; sleep 300'")
    shell.await_output("started")
    cluster.write("go", "")
    assert run.wait() == 0 and shell.wait() == 75 and seen(shell.stdout) == cluster.gpus(3, 2)
    cluster.assert_nothing_left()
