#!/bin/bash
# The plainest job: one program on all of its GPUs.
# sites: confined unconfined spur
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

gpus
