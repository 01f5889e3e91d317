import pytest
from hypothesis import given
from hypothesis import strategies as st

from aicrun.remote import protocol
from aicrun.remote.protocol import Decoder, Lost

frames = st.lists(st.tuples(st.sampled_from(["log", "err", "end"]), st.binary() | st.just(protocol.MARKER)))


@given(st.binary().filter(lambda noise: b"aicrun" not in noise), frames, st.integers(1, 40), st.integers(0, 30))
def test_frames_survive_noise_and_any_splitting_and_a_cut_gives_only_whole_ones(noise, sent, size, cut):
    wire = noise + protocol.MARKER + b"".join(protocol.frame(*frame) for frame in sent)
    wire, decoder = wire[: max(len(wire) - cut, 0)], Decoder(after_noise=True)
    received = [frame for at in range(0, len(wire), size) for frame in decoder.feed(wire[at : at + size])]
    assert received == sent[: len(received)] and (cut or received == sent)


@given(st.binary(min_size=40))
def test_garbage_is_a_lost_connection(garbage):
    with pytest.raises(Lost):
        list(Decoder().feed(b"?" + garbage))


def test_limits():
    with pytest.raises(Lost, match="garbled"):
        list(Decoder().feed(b"log 999999999\n"))
    with pytest.raises(Lost, match="login printed more"):
        list(Decoder(after_noise=True).feed(bytes(2 << 20)))
