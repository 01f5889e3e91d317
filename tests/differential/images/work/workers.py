"""Use shared memory, semaphores and child processes, as a data loader does."""

import multiprocessing
from multiprocessing import shared_memory

batch = shared_memory.SharedMemory(create=True, size=1 << 20)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.starmap(pow, [(number, 2) for number in range(4)]))
batch.unlink()
