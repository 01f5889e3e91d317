"""How a watchdog learns of the guards that shims have started."""

import os

from aicrun.containers.context import Context, EngineUse
from aicrun.containers.engine import Engine
from aicrun.containers.guard import Guards
from aicrun.records.record import Record


def test_a_lost_guard_is_noticed_though_its_filing_left_the_folders_time_as_it_was(tmp_path, monkeypatch):
    folder = tmp_path / "engines"
    folder.mkdir()
    record, engine, replaced = Record(tmp_path), Engine("docker", ("docker",), {}), []
    monkeypatch.setattr("time.monotonic", lambda: 100.0)
    guards = Guards(record, Context(None, None, {}, None))
    monkeypatch.setattr(guards, "_replace_if_lost", replaced.append)
    before = folder.stat()
    for _ in range(3):
        guards.replace_lost()
    record.write(f"engines/{engine.name}", EngineUse(engine, guard=None, guarded=True))
    os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))
    guards.replace_lost()
    assert replaced == [engine.name]
