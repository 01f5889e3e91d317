"""The script that ends what was started with `docker exec`, under the shells that images have."""

import os
import subprocess

import pytest

from aicrun.containers import entering

# A daemon, a child without variables, one whose parent has gone too, and a parent that ignores TERM.
WORK = """
    setsid sleep 300 & echo $!
    setsid env -i /bin/sleep 300 & echo $!
    (env -i /bin/sleep 300 & echo $!)
    trap '' TERM; echo $$; exec sleep 300
"""


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_it_ends_those_with_the_token_and_their_children_and_no_others(spawn, alive, shell, tmp_path):
    (tmp_path / "work").write_text(WORK)
    marks = [f"{entering.VARIABLE}={os.urandom(8).hex()}" for _ in range(2)]
    ours, other = spawn(f"env {marks[0]} sh work"), spawn(f"env {marks[1]} sh -c 'echo $$; exec sleep 300'")
    pids, spared = [ours.stdout.readline() for _ in range(4)], other.stdout.readline()
    subprocess.run([shell, "-c", entering.SCRIPT, marks[0], "1"], env={"PATH": os.defpath}, check=True)
    assert not any(map(alive, pids)) and alive(spared)
