#!/bin/bash
# The job cancels itself, and its trap leaves a note.
# ends: CANCELLED 0
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

trap 'echo "stopped early" >note.txt; exit 0' TERM
sleep 60 &
scancel "$SLURM_JOB_ID"
wait
