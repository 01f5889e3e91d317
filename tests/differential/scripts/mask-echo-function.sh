#!/bin/bash
# A function hands out CUDA's mask by echo, and the workers get HIP's.
# sites: confined
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

devices() {
    echo "$CUDA_VISIBLE_DEVICES"
}
worker=0
for _ in $(devices | tr , ' '); do
    HIP_VISIBLE_DEVICES=$worker echo "worker $worker"
    worker=$((worker + 1))
done
