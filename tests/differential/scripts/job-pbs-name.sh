#!/bin/bash
# A script from a PBS site names its job in PBS's way.
#PBS -N from-pbs

echo "$SLURM_JOB_NAME"
