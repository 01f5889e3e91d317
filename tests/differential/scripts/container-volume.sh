#!/bin/bash
# The script runs a container with variables, a volume and input, and ends with its exit code.
# sites: confined unconfined spur
# ends: FAILED 5
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

export DATASET="small set"
echo "a line of input" |
    docker run --rm -i --user "$(id -u)" -e DATASET -e EPOCHS=2 -v "$PWD:/data" -w /data rig/busybox \
        sh -c 'cat; echo "$EPOCHS epochs of $DATASET" >result.txt; exit 5'
