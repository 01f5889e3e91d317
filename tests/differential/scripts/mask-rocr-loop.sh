#!/bin/bash
# A loop starts one worker per GPU and picks each GPU with ROCr's mask, counting from 0.
# sites: confined spur
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

for i in 0 1; do
    ROCR_VISIBLE_DEVICES=$i gpus "worker $i" >"worker$i.log" &
done
wait
