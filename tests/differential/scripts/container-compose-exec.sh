#!/bin/bash
# The script reaches a service and its network by the names that compose has made from the folder's.
# needs: compose
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

set -e
cat >compose.yaml <<'END'
services:
  db: {image: rig/busybox, command: sleep 300, stop_grace_period: 0s, environment: [ROLE=database]}
END

docker compose up -d 2>/dev/null
docker exec work-db-1 sh -c 'echo "$ROLE"'
docker compose ps --format '{{.Project}} {{.Name}}'
docker network inspect --format '{{range .Containers}}{{.Name}}{{end}}' work_default
docker compose down 2>/dev/null
