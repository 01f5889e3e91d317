"""Sum over all workers, and leave a file for each. Their order over the nodes is the rendezvous's to choose."""

import os

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
count = torch.tensor([1])
dist.all_reduce(count)
with open(f"worker-{os.environ['SLURM_NODEID']}-{os.environ['LOCAL_RANK']}", "w") as file:
    file.write(f"one of {count.item()}")
dist.destroy_process_group()
