"""A slice of the chaos runs, many runs at once, and the demo."""

import pytest

from tests import chaos, demo
from tests.variants import thorough_except


@pytest.mark.parametrize("seed", thorough_except(range(10), 0))
def test_chaos(cluster, seed):
    assert chaos.random_trial(cluster, seed)


@pytest.mark.parametrize("number", thorough_except(range(3, 30, 5), 13))
def test_a_kill_at_a_write_ahead_point(cluster, number):
    assert chaos.write_ahead_trial(cluster, number)


@pytest.mark.thorough
@pytest.mark.timeout(400)
def test_fifty_runs_at_once_share_no_gpu_and_no_worktree(cluster):
    script = """
        #!/bin/sh -e
        mkdir mine; claim=$1/$(hostname)-$(hsa-agents | cut -d' ' -f2)
        mkdir $claim; sleep 0.3; rmdir $claim
        echo $PWD
    """
    repo, _ = cluster.repository({"test.sh": script})
    line = f"GITHUB_RUN_ID=1 aicrun submit --gpus 1 --repo {repo} --ref main -- ./test.sh {cluster.cwd} || echo failed"
    done = cluster.run(f"for n in $(seq 50); do ({line}) & done; wait", timeout=350)
    assert len(set(done.stdout.split()) - {"failed"}) == 50 and "failed" not in done.stdout, done.stderr
    assert "warning" not in done.stderr and len(list(cluster.path("state/mirrors").iterdir())) == 1
    cluster.assert_nothing_left()


@pytest.mark.thorough
def test_the_demo(cluster, capsys):
    demo.show(cluster)
    assert "nothing is left" in capsys.readouterr().out
