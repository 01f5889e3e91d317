#!/bin/bash
# The script splits ROCr's mask at the commas and hands each worker one entry.
# sites: confined unconfined spur
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

worker=0
for device in ${ROCR_VISIBLE_DEVICES//,/ }; do
    ROCR_VISIBLE_DEVICES=$device gpus "worker $worker" >"worker$worker.log" &
    worker=$((worker + 1))
done
wait
