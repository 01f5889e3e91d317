"""The pure part of the life cycle. tests/simulation drives the rest."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aicrun.records import lifecycle, record
from aicrun.records.lifecycle import Facts
from aicrun.records.record import Closing
from aicrun.records.verdict import Verdict

PASSED, CANCELLED = Verdict.of_command(0), Verdict.cancelled("why")
any_facts = st.builds(
    Facts,
    keeper=...,
    written_ahead=...,
    accepted=...,
    started=...,
    holding=...,
    cancellation=st.sampled_from([None, CANCELLED]),
    verdict=st.sampled_from([None, PASSED]),
    closing=st.sampled_from([None, Closing(), Closing(("a tree",))]),
)


def test_each_write_moves_a_run_on():
    writes = [
        {},
        {"written_ahead": True},
        {"accepted": True},
        {"started": True},
        {"verdict": PASSED},
        {"closing": Closing(("a tree",))},
        {"closing": Closing()},
    ]
    facts, phases = Facts("submit"), []
    for write in writes:
        facts = facts._replace(**write)
        phases.append(lifecycle.phase(facts))
    assert phases == ["created", "submitting", "queued", "running", "decided", "leftovers", "closed"]
    assert lifecycle.phase(Facts("exec", started=True, verdict=PASSED, holding=True)) == "holding"


@pytest.mark.parametrize(
    ("facts", "remedy"),
    [
        (Facts("exec", "dead", started=True), "tear down"),
        (Facts("submit", "dead", started=True), "adopt or end"),
        (Facts("submit", "away", started=True), "adopt"),
        (Facts("submit", "away", started=True, cancellation=CANCELLED), "tear down"),
        (Facts("run", "dead", verdict=PASSED), "adopt"),
        (Facts("run", closing=Closing(("a tree",))), "tear down"),
    ],
)
def test_what_an_unkept_record_needs(facts, remedy):
    assert lifecycle.remedy(facts) == remedy


@given(any_facts)
def test_a_run_that_may_have_a_keeper_is_left_to_it(facts):
    if facts.keeper in ("alive", "unknown") and not facts.closing:
        assert lifecycle.remedy(facts) == "none" and not lifecycle.lacks_session(facts)
    if lifecycle.remedy(facts).startswith("adopt"):
        assert lifecycle.lacks_session(facts)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("ab12-7-0", ("job script", "ab12", "7", "0", 1)),
        ("ab12-7-3.2", ("job script", "ab12", "7", "3", 2)),
        ("ab12_cd34", ("nested", "ab12", "", "", 1)),
    ],
)
def test_the_first_release_kept_an_execs_place_in_its_name(name, fields):
    found = record.upgraded(record.Header("exec", "cd34", (), 0, None), name)
    assert (found.role, found.parent, found.job, found.rank, found.serial) == fields
