#!/bin/bash
# The script splits CUDA's mask at the commas and hands each worker one entry.
# sites: confined
# needs: hip
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

IFS=, read -ra devices <<<"$CUDA_VISIBLE_DEVICES"
for i in "${!devices[@]}"; do
    CUDA_VISIBLE_DEVICES=${devices[i]} gpus "worker $i" >"worker$i.log" &
done
wait
