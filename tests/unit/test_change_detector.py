import threading

import pytest

from aicrun.clock import Clock, Timer
from aicrun.records import nfs
from aicrun.records.changes import ChangeDetector
from aicrun.records.heartbeat import Monitor
from aicrun.records.record import Record
from aicrun.runs.lease import Lease, Renewal
from aicrun.runs.rendezvous import Rendezvous
from aicrun.runs.steps import StepFolder
from tests.waiting import until


class Still(Clock):
    """It moves only while somebody waits."""

    time = 0.0

    def now(self):
        return self.time

    def wait(self, event, seconds):
        self.time += seconds


@pytest.fixture
def root(tmp_path):
    for folder in ("execs/one", "steps/one", "ranks/job.1", "marks"):
        (tmp_path / "runs/key" / folder).mkdir(parents=True)
    return Record(tmp_path / "runs/key")


def looks_until(detector, end):
    times = []
    while detector.clock.time < end:
        detector.rest()
        times += [detector.clock.time] * detector.is_due()
    return times


def test_looks_grow_rare_but_never_stop(root):
    detector = ChangeDetector(root, Still())
    assert len(looks_until(detector, 1)) >= 3
    looks_until(detector, 60)
    assert len(looks_until(detector, 360)) in (9, 10)


@pytest.mark.parametrize(
    "write",
    [
        lambda root: root.write("verdict", {}),
        lambda root: root.mark("holding"),
        lambda root: root.log_message("note", "text"),
        lambda root: Record(root.path / "execs/one").write("closed", {}),
        lambda root: StepFolder(root, "one").write("result", {}),
        lambda root: Rendezvous(root, "job", 1).finish("0"),
    ],
)
def test_any_write_is_seen_at_the_next_poll(root, write):
    detector = ChangeDetector(root, Still())
    looks_until(detector, 100)
    before = nfs.stamp(root.path)
    until(lambda: nfs.server_time(root.path / "marks") * 1e9 > before + 1e6)
    write(root)
    detector.rest()
    assert detector.is_due() and detector.clock.time < 102


def test_a_write_that_came_second_wakes_nobody(root):
    assert root.write("marks/once", {}, replace=False)
    before = nfs.stamp(root.path)
    until(lambda: nfs.server_time(root.path / "marks") * 1e9 > before + 1e6)
    assert not root.write("marks/once", {}, replace=False) and nfs.stamp(root.path) == before


def test_a_write_of_this_hosts_ends_the_rest(root):
    detector, woken = ChangeDetector(root, Still()), threading.Event()
    with detector.listening(woken.set):
        assert woken.wait(30)
        looks_until(detector, 100)
        woken.clear()
        Record(root.path / "execs/one").write("closed", {})
        assert woken.wait(30) and detector.is_due()


@pytest.mark.parametrize("heard_for", [0, 11, 100, 119, 500])
def test_a_lease_ends_no_sooner_than_it_says_though_it_is_seldom_written(root, heard_for):
    clock = Still()
    lease, renewal, pulses = Lease(root, 120, clock), Renewal(root, 120, clock), set()
    while not lease.check():
        if clock.time <= heard_for:
            renewal.renew()
            pulses.add(root.heartbeat.path.read_text())
        clock.time += 1
    assert 120 <= clock.time - heard_for <= 120 * 1.2 + 1 and len(pulses) == heard_for // 12 + 1


def test_a_timer_is_due_once_in_each_interval():
    clock = Still()
    timer, due = Timer(10, clock, first=2), []
    while clock.time < 25:
        due += [clock.time] * timer.is_due()
        clock.time += 1
    assert due == [2, 12, 22]


def test_a_pulse_is_overdue_after_three_of_the_intervals_that_it_has_promised(root):
    clock = Still()
    monitor = Monitor(root.heartbeat, clock)
    assert (monitor.poll(), monitor.pulses, monitor.overdue_at) == (False, 0, 3)
    root.heartbeat.pulse(next_within=15)
    clock.time = 2
    assert (monitor.poll(), monitor.pulses, monitor.overdue_at) == (True, 1, 47)
    clock.time = 40
    assert (monitor.poll(), monitor.pulses, monitor.overdue_at) == (False, 1, 47)
