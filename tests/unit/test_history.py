import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from aicrun.health import history
from aicrun.health.history import History, Outcome
from aicrun.records.verdict import Finding
from aicrun.settings import Settings
from tests.waiting import until

SOFT, HARD = Finding("gpu-busy", "neighbour", "busy"), Finding("ecc", "node", "broken", hard=True)


@pytest.fixture
def settings(tmp_path):
    return Settings(state_dir=str(tmp_path), notify_command=f"cat >>{tmp_path}/told")


def play(settings, story):
    """Each word is a node's letter, then + for a pass, - for a failing test, or ! for a failure of the node's kind."""
    stored, jobs = History(settings), itertools.count(len(list(settings.path("state_dir").rglob("*"))) * 100)
    for node, result in story.split():
        outcome = Outcome(node, "passed" if result == "+" else "failed", job=str(next(jobs)), stage="test")
        history.record(outcome._replace(finding=SOFT if result == "!" else None), settings)
        before = stored.now()
        until(lambda before=before: stored.now() > before)  # the file system's clock ticks coarsely
    return sorted(stored.incidents())


@pytest.mark.parametrize(
    ("story", "avoided"),
    [
        ("a! a!", []),
        ("a! a! a!", ["a"]),
        ("a! a! a+ a!", []),
        ("a- a- a- a- a- a- a-", []),
        ("a- b+ a- a- a- a-", ["a"]),
        ("b+ a- a- a- a- a-", []),  # a commit may have broken the stage since
        ("a- b+ a- b- a- a- a-", []),  # a flaky test
    ],
)
def test_when_a_node_is_avoided(settings, story, avoided):
    assert play(settings, story) == avoided


def test_clearing_starts_the_streak_afresh(settings):
    play(settings, "a! a! a!")
    assert History(settings).clear("a")
    assert play(settings, "a! a!") == []


def test_an_incident_runs_out_and_the_next_is_told_again(settings, tmp_path):
    brief = settings._replace(avoid_for=0.05)
    for _ in range(2):
        history.record(Outcome("a", "failed", finding=HARD), brief)
        until(lambda: not History(brief).incidents())
    assert len((tmp_path / "told").read_text().splitlines()) == 2


def test_many_writers_lose_nothing_and_tell_once(settings, tmp_path):
    with ThreadPoolExecutor(16) as pool:
        list(
            pool.map(
                lambda job: history.record(Outcome("a", "failed", job=str(job), finding=HARD), settings),
                range(64),
            )
        )
    assert [node.runs for node in history.summarise(History(settings))] == [64]
    assert len((tmp_path / "told").read_text().splitlines()) == 1


def test_the_tasks_of_one_job_count_once(settings):
    for _ in range(8):
        history.record(Outcome("a", "failed", job="1", finding=SOFT), settings)
    assert [(node.runs, node.streak, node.incident) for node in history.summarise(History(settings))] == [(1, 1, None)]
