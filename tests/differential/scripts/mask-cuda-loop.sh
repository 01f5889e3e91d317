#!/bin/bash
# A loop starts one worker per GPU and picks each GPU with CUDA's mask.
# sites: confined unconfined spur
# needs: hip
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

for i in 0 1; do
    CUDA_VISIBLE_DEVICES=$i gpus "worker $i" >"worker$i.log" &
done
wait
