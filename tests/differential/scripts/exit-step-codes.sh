#!/bin/bash
# One task is killed and another cannot be found, while the script goes on and prints the codes of srun.
# sites: confined unconfined spur
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

srun sh -c 'kill -KILL $$' 2>&1 | grep -v "Force Terminated"
echo "a killed task gives ${PIPESTATUS[0]}"
srun no-such-program 2>/dev/null
echo "a missing program gives $?" >missing.txt
