import time

from aicrun.head import tail
from aicrun.head.tail import Tail


def read(reader, **options):
    return b"".join(reader.read(**options))


def test_a_block_that_has_not_arrived_is_not_taken_for_zeros(tmp_path):
    for start in (b"first", b"x" * (tail.CHUNK - 10)):
        (log := tmp_path / "log").write_bytes(start + bytes(8192) + b"third")
        reader = Tail(log)
        assert read(reader, finished=False) == start
        log.write_bytes(start + b"2" * 8192 + b"third")
        assert read(reader, finished=False) == b"2" * 8192 + b"third"


def test_zeros_that_stay_are_passed_on(tmp_path, monkeypatch):
    content = b"a" + bytes(3 * tail.CHUNK) + b"b\0"
    (log := tmp_path / "log").write_bytes(content)
    assert read(Tail(log)) == content
    reader = Tail(log)
    assert read(reader, finished=False) == b"a"
    assert reader.holds_back
    later = time.monotonic() + 60
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert read(reader, finished=False) == content[1:]
    assert not reader.holds_back
