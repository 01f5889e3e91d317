"""Locks among the processes of one host."""

import os

import pytest

from aicrun import locks
from aicrun.errors import Unreachable
from aicrun.waiting import Wait


def test_a_lock_has_one_holder_until_it_is_released():
    name = os.urandom(8).hex()
    with locks.HostLock(name) as second:
        with locks.HostLock(name) as first:
            assert (first.try_acquire(), second.try_acquire()) == (True, False)
        assert second.try_acquire()


def test_a_wait_for_a_lock_ends_when_it_is_free_or_the_time_is_up(tmp_path):
    topic = str(tmp_path) * 10  # longer than a socket's name can be
    held = locks.acquire(topic, Wait("the lock", 0))
    with pytest.raises(Unreachable):
        locks.acquire(topic, Wait("the lock", 0))
    locks.acquire(topic, Wait("the lock", 30), pause=lambda seconds: held.release()).release()
