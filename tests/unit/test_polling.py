"""How often a wait asks the controller."""

import pytest

from aicrun.errors import Unreachable
from aicrun.node import scheduler_shims
from aicrun.schedulers.base import JobStatus


@pytest.mark.parametrize("is_down", [False, True])
def test_the_wait_for_the_end_of_an_sruns_job_backs_off(monkeypatch, is_down):
    sleeps = []
    monkeypatch.setattr(scheduler_shims.time, "sleep", sleeps.append)

    def statuses():
        if sum(sleeps) >= 300:
            return [JobStatus("7", "ci", "CANCELLED", final=True, batch=False)]
        if is_down:
            raise Unreachable("no answer")
        return [JobStatus("7", "ci", "COMPLETING", final=False, batch=False)]

    assert scheduler_shims.confirm_success(statuses) == 143
    assert sleeps[0] <= 0.25 and max(sleeps) <= 10 and len(sleeps) < 50
