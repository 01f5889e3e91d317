#!/bin/bash
# A comment names CUDA's mask behind a line that uses HIP's, which plain sbatch does not set.
# needs: hip
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

[ $# = 0 ] && gpus "GPUs ${HIP_VISIBLE_DEVICES:-${AICRUN_RUN:+withheld}}" | sed 's/0,1//' # was CUDA_VISIBLE_DEVICES=0
