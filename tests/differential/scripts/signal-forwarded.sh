#!/bin/bash
# A trap in the batch shell passes USR1 on to srun, which passes it to the task.
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

cat >train <<'EOF'
trap 'echo "the task got USR1"; exit 0' USR1
touch ready
while :; do sleep 0.05; done
EOF
srun bash train &
step=$!
trap 'kill -USR1 "$step"' USR1
await ready
scancel --batch --signal=USR1 "$SLURM_JOB_ID"
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
echo "srun ended with $?"
