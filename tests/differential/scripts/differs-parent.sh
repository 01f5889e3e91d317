#!/bin/bash
# It looks at the process above it.
#SBATCH --nodelist=node1

{
    cat /proc/$PPID/comm
    [[ $SLURM_TASK_PID == "$$" ]] && echo "it is the task"
} >parent.txt || true
