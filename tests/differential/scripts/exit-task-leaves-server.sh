#!/bin/bash
# The first rank starts a helper for the second, and ends before either has begun its work.
#SBATCH --nodes=1
#SBATCH --ntasks=2

srun bash -c '
    if [ "$SLURM_PROCID" = 0 ]; then
        (sleep 1; echo served >answer) &
    else
        await answer && cat answer
    fi'
