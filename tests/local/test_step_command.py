"""The line by which a step's script starts in an image. Here it runs without one, as if with --ipc=host."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from aicrun.node import step_command
from aicrun.node.workspace import Workspace
from aicrun.records import files
from aicrun.runs.steps import Order


@pytest.mark.parametrize(("end", "code"), [("exit 3", 3), ("exec sleep 60", 143)])
def test_the_script_goes_with_its_step(monkeypatch, end, code):
    monkeypatch.setattr(os, "environ", {"PATH": os.defpath})
    order = Order(files.new_token(), ("bash", "-e", "step.sh"), f'read; echo "$0$REPLY"; {end}', file="step.sh")
    command = step_command.in_container(order._replace(is_of_workflow=True), Workspace(None, None, {}))[0]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ, text=True, start_new_session=True, **pipes) as step:
        print(" input", file=step.stdin, flush=True)
        script, read = step.stdout.readline().split()
        if code > 128:
            os.killpg(step.pid, signal.SIGTERM)
    is_left = Path(script).exists()
    Path(script).unlink(missing_ok=True)
    assert (is_left, step.returncode, read) == (False, code, "input")
