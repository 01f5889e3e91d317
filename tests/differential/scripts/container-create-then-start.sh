#!/bin/bash
# One step creates a container, and a later step starts it and takes its exit code.
# sites: confined unconfined spur
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

name=work-$(hostname)
srun docker create --name "$name" rig/busybox sh -c 'echo "the work ran"; exit 4' >/dev/null
srun docker start --attach "$name" >work.log
echo "the container ended with $?"
docker rm "$name"
