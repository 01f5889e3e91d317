#!/usr/bin/env python3
"""Run one ephemeral GitHub runner in one job. Whatever its workflow starts gets that job's GPUs, and goes with it."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

# The runner reads its options from such variables, and keeps this one from its steps.
CONFIGURATION = "ACTIONS_RUNNER_INPUT_JITCONFIG"
START = 'cp -a "$0"/. . && exec ./run.sh'


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scope", required=True, help="repos/OWNER/REPO or orgs/ORG")
    parser.add_argument("--token-file", required=True, type=Path, help="holds a token that may register runners")
    parser.add_argument("--runner", required=True, help="an unpacked, unconfigured runner that the nodes can read")
    parser.add_argument("--labels", default="self-hosted,gpu")
    parser.add_argument("--group", type=int, default=1, help="the id of the runner group")
    parser.add_argument("--api", default="https://api.github.com")
    parser.add_argument("options", nargs="*", metavar="-- OPTION", help="for aicrun submit and sbatch")
    return parser.parse_args()


def ask(given: argparse.Namespace, method: str, path: str, body: Any = None) -> Any:
    headers = {
        "Authorization": f"Bearer {given.token_file.read_text().strip()}",
        "Accept": "application/vnd.github+json",
        "Content-Type": "application/json",
    }
    url, data = f"{given.api}/{given.scope}/actions/runners/{path}", json.dumps(body).encode() if body else None
    with urllib.request.urlopen(urllib.request.Request(url, data, headers, method=method), timeout=60) as answer:
        return json.loads(answer.read() or "null")


def run(given: argparse.Namespace, configuration: str) -> int:
    """The runner works in a worktree, since aicrun can remove what containers have written there as root."""
    with tempfile.TemporaryDirectory() as empty:
        flags = ["--stage=runner", f"--send={empty}", f"--env={CONFIGURATION}", *given.options]
        argv = ["aicrun", "submit", *flags, "--", "sh", "-c", START, os.path.abspath(given.runner)]
        with subprocess.Popen(argv, env=os.environ | {CONFIGURATION: configuration}) as aicrun:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, lambda number, _: aicrun.send_signal(number))
    return aicrun.returncode if aicrun.returncode >= 0 else 128 - aicrun.returncode


def unregister(given: argparse.Namespace, runner_id: int) -> None:
    """GitHub has done that already for a runner that has had its job."""
    try:
        ask(given, "DELETE", str(runner_id))
    except OSError as error:
        if not (isinstance(error, urllib.error.HTTPError) and error.code == 404):
            print(f"ephemeral.py: runner {runner_id} is still registered: {error}", file=sys.stderr)


def main() -> int:
    given = parse()
    wanted = {
        "name": f"aicrun-{os.urandom(4).hex()}",
        "runner_group_id": given.group,
        "labels": given.labels.split(","),
    }
    try:
        made = ask(given, "POST", "generate-jitconfig", wanted)
    except OSError as error:
        sys.exit(f"ephemeral.py: cannot register a runner for {given.scope}: {error}")
    try:
        return run(given, made["encoded_jit_config"])
    finally:
        unregister(given, made["runner"]["id"])


if __name__ == "__main__":
    sys.exit(main())
