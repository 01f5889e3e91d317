#!/bin/bash
# The batch shell traps USR1 while it waits for a child, which does not get the signal.
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1
#SBATCH --signal=B:USR1@60

trap 'echo "the script got USR1"; touch stop' USR1
sh -c 'trap "echo the child got USR1" USR1; touch ready; await stop; echo "the child stops" >child.log' &
child=$!
await ready
scancel --batch --signal=USR1 "$SLURM_JOB_ID"
until wait "$child"; do :; done
echo "the script goes on"
