"""The fuzzer's targets, on what it has found and on seeded changes to its examples."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import fuzz

ENDED = "JobId=7 JobName=x\n   UserId=ci(5)\n   JobState=FAILED\n   NodeList=n ExitCode={}\n"
FOUND = [
    ("scontrol", ENDED.format("999:0")),
    ("scontrol", ENDED.format("-1:0")),
    ("scontrol", ENDED.format("0:128")),
    # These took time by the square of their length.
    pytest.param("gres", "(" * 1_000_000, id="open brackets"),
    pytest.param("hostlist", "[1]" * 300_000, id="many ranges"),
    pytest.param("options", "a\0" * 300_000, id="many operands"),
]


@pytest.mark.parametrize(("target", "source"), FOUND)
def test_what_the_fuzzer_has_found(target, source):
    fuzz.run(target, source)


@pytest.mark.parametrize("target", fuzz.TARGETS)
@given(data=st.data())
def test_a_changed_example_is_parsed_or_refused(target, data):
    source = data.draw(st.sampled_from(fuzz.TARGETS[target][1]))
    for _ in range(data.draw(st.integers(0, 5))):
        start = data.draw(st.integers(0, len(source)))
        cut, added = data.draw(st.integers(0, 4)), data.draw(st.sampled_from(fuzz.WORDS) | st.text(max_size=3))
        source = source[:start] + added + source[start + cut :]
    fuzz.run(target, source)
