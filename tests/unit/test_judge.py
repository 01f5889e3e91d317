from hypothesis import given
from hypothesis import strategies as st

from aicrun.records.verdict import Verdict
from aicrun.runs import judge
from aicrun.schedulers.base import FINAL, JobStatus

states = st.sampled_from(sorted(FINAL | {"PREEMPTED", "RUNNING", "PENDING", "REQUEUE_HOLD"}))
own_verdicts = st.none() | st.integers(-15, 3).map(Verdict.of_command) | st.just(Verdict.cancelled("why"))


@given(states, st.integers(-1, 3), st.sampled_from([0, 9]), own_verdicts)
def test_success_needs_both_the_scheduler_and_the_command(state, code, signal, own):
    verdict = judge.of_job(JobStatus("1", "ci", state, state in FINAL, exit_code=code, signal=signal), own)
    assert (verdict.code == 0) == (state == "COMPLETED" and own is not None and own.code == 0)
    assert 0 <= verdict.code < 256 and verdict.reason and verdict.retry == (verdict.code == 75)


def test_a_real_failure_is_not_hidden_behind_one_that_a_retry_could_mend():
    verdicts = [Verdict.of_command(0), Verdict.infrastructure("scheduler", "node"), Verdict.of_command(2)]
    assert [judge.fold(verdicts[:n]).code for n in (1, 2, 3)] == [0, 75, 2]
