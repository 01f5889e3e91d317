#!/usr/bin/env python3
# A Python launcher sets the mask in its own environment before it starts each worker.
# needs: hip
# fmt: off
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

import os
import subprocess

workers = []
for rank in range(int(os.environ["SLURM_GPUS_ON_NODE"])):
    os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
    workers.append(subprocess.Popen(["gpus", f"worker {rank}"], stdout=subprocess.PIPE, text=True))
for worker in workers:
    print(worker.communicate()[0], end="")
