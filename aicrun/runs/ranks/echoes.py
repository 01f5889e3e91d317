"""Telling a rank that has failed from one that has only lost it. The second often exits first."""

import re

_LOST_PEER = (
    r"Connection (reset|closed) by (peer|remote)|Watchdog caught collective operation timeout|ncclRemoteError"
    r"|remote process exited|Timed out waiting \d+ms for|DistNetworkError|DistStoreError|Socket Timeout"
)
_KILLED = r"Signal \d+ \(SIG(KILL|SEGV|BUS|ILL|FPE)\)|exitcode: -(9|11|7|4|8)\b"  # in torchrun's words
_OWN_ERROR = r"(?m)^(\[rank\d+\]: )?[\w.]*(Error|Exception)\b|Memory access fault"


def is_echo(end_of_log: str) -> bool:
    """A node's other workers lose their peer too, so what counts is whether anything went wrong here before that."""
    lost = re.search(_LOST_PEER, end_of_log)
    if lost is None or re.search(_KILLED, end_of_log):
        return False
    return not re.search(_OWN_ERROR, end_of_log[: end_of_log.rfind("\n", 0, lost.start()) + 1])
