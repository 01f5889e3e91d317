"""Copying a job's output to the run's log."""

from types import SimpleNamespace

import pytest

from aicrun.clock import Clock
from aicrun.head.logs import Logs
from aicrun.records.identity import Job, Process
from aicrun.records.record import Header, Submission
from aicrun.records.store import Store


@pytest.fixture
def rank(tmp_path):
    """The logs of a run, and what follows its job. That has one rank, which writes to the file `out`."""
    store, me = Store(tmp_path / "state"), Process.current()
    record = store.create("key", Header("submit", "a" * 16, (), 0, me))
    script = store.create("rank", Header("exec", "b" * 16, (), 0, me), inside=record)
    script.write("progress", {"node": "node1", "output": str(tmp_path / "out")})
    submission = Submission(Job("slurm", "", "1", "me", "c" * 16), "submit", me, rejected=False, per_node=True)
    scripts = SimpleNamespace(records=[script])
    follower = SimpleNamespace(
        submission=submission, job_id="1", waiting_for=lambda: None, scripts=scripts, verdict=None, statuses={}
    )
    return Logs(record, Clock()), follower


def test_every_line_but_a_workflow_command_gets_its_nodes_name(rank, tmp_path):
    logs, follower = rank
    commands = "::add-mask::x\n  ::error file=a,line=1::no\n::stop-commands::T\n::T::\n"
    (tmp_path / "out").write_text(f"{commands}::1 localhost\ntest.py::a::b")
    logs.update([follower], final=True)
    assert (logs.record.path / "log").read_text() == f"{commands}node1: ::1 localhost\nnode1: test.py::a::b\n"


def test_output_counts_as_lost_until_it_has_been_copied(rank, tmp_path):
    logs, follower = rank
    (tmp_path / "out").write_text("result\n")
    (logs.record.path / "log").symlink_to("/dev/full")
    logs.update([follower])
    assert "No space left" in logs.loss
    (logs.record.path / "log").unlink()
    logs.update([follower], final=True)
    assert not logs.loss and (logs.record.path / "log").read_text() == "node1: result\n"
