#!/bin/bash
# The batch shell gets TERM as a warning, and takes five seconds to save.
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

save() {
    echo "saving"
    sleep 5
    echo "saved" | tee checkpoint
    exit 0
}
trap save TERM
scancel --batch --signal=TERM "$SLURM_JOB_ID"
while :; do sleep 0.05; done
