#!/bin/bash
# Variables give the partition and the time limit, and squeue shows the start as a date.
# sites: confined unconfined spur
# before: export SBATCH_PARTITION=gpu SBATCH_TIMELIMIT=17
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

squeue --noheader --jobs="$SLURM_JOB_ID" --format='partition %P, limit %l'
case $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%S) in
????-??-??T??:??:??) echo "the start is a date" ;;
*) echo "the start is no date" ;;
esac
