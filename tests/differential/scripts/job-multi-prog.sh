#!/bin/sh
# A POSIX shell script starts a different program for each rank.
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1
#SBATCH --ntasks=3

cat >ranks.conf <<'EOF'
0 echo server %t
1-2 gpus client-%o
EOF
srun --label --multi-prog ranks.conf | sort
