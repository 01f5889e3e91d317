import pytest

from aicrun.runs import rendezvous

LOST = "[rank2]: RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:1\n"


@pytest.mark.parametrize(
    ("log", "is_secondary"),
    [
        (f"step 7\n{LOST}ChildFailedError: train.py FAILED\n", True),
        ("Watchdog caught collective operation timeout\nSignal 6 (SIGABRT) received by PID 7\n", True),
        (f"[rank3]: ValueError: bad batch\n{LOST}", False),
        (f"{LOST}traceback : Signal 9 (SIGKILL) received by PID 7\n", False),
        ("AssertionError\n", False),
    ],
)
def test_only_a_rank_whose_first_trouble_is_a_lost_peer_is_a_secondary_failure(log, is_secondary):
    assert rendezvous.is_secondary_failure(log) == is_secondary
