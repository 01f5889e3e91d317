#!/bin/bash
# The batch shell dies of a segmentation fault.
# ends: FAILED 139
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

ulimit -c 0
echo "about to crash"
kill -SEGV $$
echo "this is not reached"
