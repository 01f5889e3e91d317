#!/bin/bash
# The script moves ROCr's mask to HIP's for a framework that refuses the former, so only HIP's answer counts.
# sites: confined unconfined spur
# needs: hip
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

export HIP_VISIBLE_DEVICES=$ROCR_VISIBLE_DEVICES
unset ROCR_VISIBLE_DEVICES
gpus | sed 's/rocr=[^]]*] //'
