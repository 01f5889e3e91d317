#!/bin/bash
# A step that hangs is stopped by timeout, whose alarm is rung early, and another step follows.
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

timeout 60 srun sh -c 'touch ready; exec sleep 600' 2>/dev/null &
await ready
kill -ALRM $!
wait $!
echo "timeout ended with $?"
timeout 60 srun gpus "the next step" 2>/dev/null
