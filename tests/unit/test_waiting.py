"""When a wait for another program is given up."""

import contextlib
import math
from types import SimpleNamespace

import pytest

from aicrun import waiting
from aicrun.errors import Unreachable
from aicrun.waiting import Deadline, Wait


@pytest.fixture
def hang(monkeypatch):
    """Returns for how many seconds a program that never answers is waited for."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(waiting, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(waiting, "_told", {})

    def wait_for(party):
        began = clock.now
        with pytest.raises(Unreachable):
            wait = Wait("an answer", 60, party)
            while True:
                clock.now += 1
                wait.tick()
        return clock.now - began

    return wait_for


@pytest.mark.parametrize(
    ("deadlines", "seconds"),
    [
        ([], [60, 60, 60]),
        ([(math.inf, math.inf)], [60, 60, 60]),
        ([(30, math.inf)], [30, 0, 30]),
        ([(30, math.inf), (10, math.inf)], [10, 0, 10]),
        ([(10, math.inf), (30, math.inf)], [10, 0, 10]),
        ([(math.inf, 12), (30, math.inf)], [12, 0, 1]),
        ([(math.inf, 0)], [5, 0, 1]),
    ],
)
def test_the_tightest_deadline_decides_and_a_program_that_has_hung_is_not_asked_again(hang, deadlines, seconds):
    with contextlib.ExitStack() as entered:
        for each, end in deadlines:
            entered.enter_context(Deadline(each=each)).end_by(end)
        assert [hang("docker"), hang("docker"), hang("squeue")] == seconds
    assert hang("docker") == 60


@pytest.mark.parametrize(("end", "seconds"), [(math.inf, 60), (100, 0)])
def test_silence_outlasts_an_inner_deadline_only_within_one_that_limits_anything(hang, end, seconds):
    with Deadline() as outer:
        with Deadline(each=10):
            hang("docker")
            outer.end_by(end)
        assert hang("docker") == seconds


def test_a_poll_can_cut_a_wait_short_but_not_one_that_is_for_no_program(hang):
    with Deadline(poll=lambda: deadline.end_by(8)) as deadline:
        assert (hang("docker"), hang(""), waiting.is_late()) == (8, 60, True)
    assert not waiting.is_late()
