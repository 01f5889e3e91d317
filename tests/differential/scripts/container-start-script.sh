#!/bin/bash
# A start script under srun leaves a server in a container, which a later step and the batch script both use.
# sites: confined unconfined spur
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

set -e
name=server-$(hostname)
trap 'docker rm -f "$name"' EXIT
cat >start.sh <<'EOF'
#!/bin/bash
docker run --detach --name "$1" rig/busybox sleep 600 >/dev/null
docker exec "$1" sh -c 'echo "the server is up" >/tmp/state'
EOF
srun bash start.sh "$name"
srun docker exec "$name" cat /tmp/state
docker exec "$name" cat /tmp/state
