#!/bin/bash
# A wrapper that the script writes gives each rank the GPU of its local id.
# sites: confined
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1
#SBATCH --ntasks-per-node=2

cat >select_gpu <<'EOF'
#!/bin/bash
export ROCR_VISIBLE_DEVICES=$SLURM_LOCALID
exec "$@"
EOF
chmod +x select_gpu
srun --label ./select_gpu gpus | sort
