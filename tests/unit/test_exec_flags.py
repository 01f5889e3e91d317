"""exec reads its commonest flags without click. Both ways must agree."""

from hypothesis import example, given
from hypothesis import strategies as st

from aicrun.cli import direct
from aicrun.cli.work import exec_command

FLAGS = [flag for option in exec_command.params for flag in option.opts if flag.startswith("--")]
VALUES = ["0", "2", "-1", "1.5m", "warn", "local", "", "--", "--gpus", "x=y", "\N{SUPERSCRIPT TWO}"]
WORDS = st.sampled_from([*FLAGS, *VALUES])
PAIRS = st.tuples(st.sampled_from(FLAGS), st.sampled_from(VALUES))
PARTS = st.one_of(PAIRS, PAIRS.map(lambda pair: ("=".join(pair),)), st.tuples(WORDS))


@given(st.lists(PARTS, max_size=3))
@example([("--gpus", "1"), ("--timeout=30m",), ("--keep-job",), ("--check", "warn"), ("--gpus=2",)])
@example([("--stage", "--gpus"), ("--ports", "2"), ("--keep-containers",), ("--scheduler=local",)])
def test_what_is_read_without_click_is_what_click_reads(parts):
    arguments = [*(word for part in parts for word in part), "--", "make", "--gpus", "--"]
    if call := direct.plain_call(arguments):
        read = exec_command.make_context("exec", arguments).params
        given = {name: value for name, value in read.items() if value not in (None, "", ()) and value is not False}
        assert given == {"cmd": call.command, **call.settings, **call.work}


def test_the_commonest_flags_need_no_click():
    call = direct.plain_call(["--gpus", "1", "--timeout=30m", "--", "make"])
    assert call == (("make",), {"timeout": "30m"}, {"gpus": 1})
    assert direct.plain_call(["--dry-run", "--", "x"]) is None
