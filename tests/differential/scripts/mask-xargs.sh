#!/bin/bash
# A pool of xargs workers takes the number of each slot as HIP's mask.
# sites: confined unconfined spur
# needs: hip
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

cat >worker <<'EOF'
#!/bin/sh
touch "$1.started"
await first.started
await second.started
gpus "slot $HIP_VISIBLE_DEVICES"
EOF
printf '%s\n' first second | xargs -P 2 -n 1 --process-slot-var=HIP_VISIBLE_DEVICES sh worker | sort
