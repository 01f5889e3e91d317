"""Expanding Slurm's compact lists, such as `node[01-03,7],gpu5` and `0,2-3`."""

import itertools
import re

from aicrun import text
from aicrun.errors import Refusal

MAX_ITEMS = 200_000


def expand(hostlist: str) -> list[str]:
    """Return the names in a host list."""
    if "[" not in hostlist and "]" not in hostlist:  # the usual case, which spares exec three patterns to compile
        names = hostlist.replace(",", " ").split()
        _within_limit(len(names), hostlist)
        return names
    if not re.fullmatch(r"(?:[^\[\]]|\[[^\[\]]*\])*", hostlist):
        raise Refusal(f"{hostlist[:200]!r} is not a host list: its brackets do not pair up.")
    names = []
    for item in re.findall(r"(?:[^,\[\s]|\[[^\]]*\])+", hostlist):
        pieces = re.split(r"\[([^\]]*)\]", item)
        choices: list[list[str]] = []
        count = 1
        for at, piece in enumerate(pieces):
            choices.append(_padded(piece) if at % 2 else [piece])
            count *= len(choices[-1])
            _within_limit(len(names) + count, hostlist)
        names += map("".join, itertools.product(*choices))
    return names


def indices(ranges: str) -> list[int]:
    """Return the numbers in a list of numbers and ranges."""
    return [int(number) for number in _padded(ranges)] if ranges else []


def _padded(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        first, dash, last = part.partition("-")
        last = last if dash else first
        if not (text.is_number(first) and text.is_number(last)) or int(last) < int(first):
            raise Refusal(f"{ranges[:200]!r} is not a list of numbers and ranges.")
        low, high = int(first), int(last)
        _within_limit(len(numbers) + high - low + 1, ranges)
        numbers += (f"{number:0{len(first)}}" for number in range(low, high + 1))
    return numbers


def _within_limit(size: int, source: str) -> None:
    if size > MAX_ITEMS:
        raise Refusal(f"{source[:200]!r} expands to more than {MAX_ITEMS:,} items.")
