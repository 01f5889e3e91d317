"""`python -m tests.simulation COUNT [FIRST_SEED]`: that many histories, on every core."""

import collections
import math
import sys
from concurrent.futures import ProcessPoolExecutor

from tests.simulation import histories

BATCH = 250


def main(count, first_seed=0):
    seeds = range(int(first_seed), int(first_seed) + math.ceil(int(count) / BATCH))
    with ProcessPoolExecutor() as pool:
        counts = sum(pool.map(histories.explore, [BATCH] * len(seeds), seeds), collections.Counter())
    print("no violation:", ", ".join(f"{name} {number}" for name, number in sorted(counts.items())))


if __name__ == "__main__":
    main(*sys.argv[1:])
