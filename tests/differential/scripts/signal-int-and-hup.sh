#!/bin/bash
# The batch shell traps INT and HUP, and carries on after each.
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

for name in INT HUP; do
    trap "echo 'the script got $name'; touch got-$name" "$name"
    scancel --batch --signal="$name" "$SLURM_JOB_ID"
    until [ -e "got-$name" ]; do sleep 0.05; done
done
gpus afterwards
