#!/bin/bash
# The job submits a second one, which starts when the first has succeeded.
# sites: confined unconfined spur
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

cat >evaluate.sh <<'EOF'
#!/bin/bash
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node2
#SBATCH --output=evaluate.log
note-environment evaluate
cat model.txt
gpus evaluate
EOF
next=$(sbatch --parsable --dependency="afterok:$SLURM_JOB_ID" evaluate.sh)
echo "job $next follows"
gpus train >model.txt
