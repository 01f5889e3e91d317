#!/bin/bash
# A task gets TERM as a warning, and takes five seconds to save.
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

cat >train <<'EOF'
trap 'echo "saving"; sleep 5; echo "saved" | tee checkpoint; exit 0' TERM
touch ready
while :; do sleep 0.05; done
EOF
srun bash train >train.log &
await ready
scancel --signal=TERM "$SLURM_JOB_ID.0"
wait $!
echo "srun ended with $?"
