"""GitHub's cancel reaches only a step's first process. Whatever stands between that and aicrun, the run ends."""

import json
import signal

import psutil
import pytest

from tests.rig.runner import GITHUB, assignments
from tests.waiting import until

SHAPES = {
    "plain": "{}",
    "exec": "exec {}",
    "pipe": "{} | cat",
    "wrapper": "bash wrapper.sh",
    "trap": "trap 'echo never' INT TERM; {}",
    "exit-trap": "trap 'echo bye' EXIT; {}",
    "background": "{} &\ntrap 'kill $!' INT TERM; wait",
}


@pytest.mark.parametrize("shape", SHAPES)
def test_githubs_cancel_leaves_nothing_whatever_the_step_looks_like(sh, spawn, git, alive, tmp_path, shape):
    git("repo", "touch file")
    line = "aicrun submit --grace 0 --repo repo -- sh -c 'trap \"\" TERM INT; echo $$; exec sleep 300'"
    (tmp_path / "wrapper.sh").write_text(f"trap 'echo never' INT TERM\n{line}")
    (tmp_path / "step.sh").write_text("echo $$\n" + SHAPES[shape].format(line))
    (tmp_path / "worker.sh").write_text(f"{assignments(GITHUB)} bash -e step.sh; read line")
    worker = spawn("bash worker.sh")
    step, command = psutil.Process(int(worker.stdout.readline())), worker.stdout.readline()
    parts = [step, *step.children(recursive=True)]
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):  # with shorter pauses than GitHub's
        if psutil.wait_procs([step], 0 if number == signal.SIGINT else 0.5)[1]:
            step.send_signal(number)
    until(lambda: not (alive(command) or any(alive(part.pid) for part in parts)))
    [run] = json.loads(sh("aicrun status --json").stdout)["runs"]
    assert (run["state"], run["left"]) == ("cancelled", []) and not list(tmp_path.glob("state/worktrees/*"))
