#!/bin/bash
# Two steps run side by side, each on one GPU of the job.
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1
#SBATCH --ntasks=2
#SBATCH --mem-per-cpu=500M

for name in first second; do
    srun --exact --ntasks=1 --gres=gpu:1 --output="$name.log" \
        sh -c "touch $name.started; gpus $name; await second.started" &
    await "$name.started"
done
wait
