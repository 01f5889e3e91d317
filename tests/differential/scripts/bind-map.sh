#!/bin/bash
# A list, and then bit masks, give the ranks their GPUs in reverse, counting within the job.
# sites: confined
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1
#SBATCH --ntasks=2

srun --label --gpu-bind=map_gpu:1,0 gpus map 2>&1 | sort
srun --label --gpu-bind=mask_gpu:0x2,0x1 gpus mask 2>&1 | sort
