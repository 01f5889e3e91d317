#!/bin/tcsh
# A tcsh script sets a variable and starts a step.
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

setenv OMP_NUM_THREADS 1
gpus script
srun sh -c 'note-environment task; gpus task'
echo "srun ended with $status"
