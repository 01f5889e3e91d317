#!/bin/bash
# The job copies its log, once by the default name and once by the name that scontrol gives.
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

set -e
echo "the result is 42"
mkdir results
cp "slurm-$SLURM_JOB_ID.out" results/by-default.log
log=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *StdOut=//p')
cp "$log" results/by-scontrol.log
echo "the log is $log"
