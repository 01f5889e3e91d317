"""A workflow that is cancelled, or whose runner is killed, leaves nothing on the cluster and a whole workspace."""

import hashlib
from pathlib import Path

import pytest

from tests.rig.act import REMOTE_HOME, Act, needs_act, start_github
from tests.rig.runner import Runner
from tests.variants import thorough

WORKFLOW = """
on: push
jobs:
  test:
    runs-on: self-hosted
    env:
      AICRUN_LEASE: 15
      AICRUN_SSH_CONFIG: %(ssh_config)s
      FILL: rm -f part-*; for n in $(seq $COUNT); do head -c $SIZE /dev/urandom >part-$COUNT-$n; done; sha256sum part-* >sums
    steps:
      - run: COUNT=30 SIZE=%(alloc)s; eval "$FILL"
      - uses: OWNER/aicrun@main
        with: {mode: alloc, host: head}
      - run: docker run -d rig/busybox sleep 300
      - run: COUNT=31 SIZE=%(there)s; eval "$FILL"
        env: {AICRUN_ON: runner}
      - run: COUNT=32 SIZE=%(back)s; eval "$FILL"
      - run: echo started; sleep 300
"""
TRANSFERS = ("alloc", "there", "back")


@needs_act
@pytest.mark.parametrize(
    ("moment", "end"),
    [
        (pytest.param if (moment, end) == ("back", "cancel") else thorough)(moment, end)
        for moment in (*TRANSFERS, "command")
        for end in ("cancel", "kill act", "kill all")
    ],
)
def test_an_end_at_any_moment_leaves_nothing_there_and_whole_files_here(cluster, moment, end):
    start_github(cluster)
    relay = Runner(cluster).proxy()
    cluster.write("slow", "")
    cluster.write("remote/ssh_config", cluster.read("ssh_config"), mode=0o644)
    sizes = {transfer: "1M" if transfer == moment else "1" for transfer in TRANSFERS}
    act = Act(cluster, WORKFLOW % (sizes | {"ssh_config": f"{REMOTE_HOME}/ssh_config"}), remote=True)
    if moment == "command":
        act.await_output("started")
    else:
        relay.await_output("slow")
    if end == "kill all":
        cluster.kill_at_once("^act |action.js|aicrun (alloc|step)|ssh ", "other")
    else:
        act.process.signal("INT" if end == "cancel" else "KILL")
    assert act.wait() != 0
    act.assert_nothing_left()

    workspace = act.home / Path(act.folders["test"][0]).relative_to(REMOTE_HOME)
    sums = dict(reversed(line.split()) for line in (workspace / "sums").read_text().splitlines())
    found = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in workspace.iterdir()}
    del found["sums"]
    assert found == sums and len(sums) == {"alloc": 30, "there": 31, "back": 31, "command": 32}[moment]
