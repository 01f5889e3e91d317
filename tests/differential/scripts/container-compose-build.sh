#!/bin/bash
# Compose builds an image, and two of its commands share a volume.
# needs: compose
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

set -e
export DOCKER_BUILDKIT=0
printf 'FROM rig/busybox\nENV WORD=built\n' >Dockerfile
cat >compose.yaml <<'END'
services:
  test: {build: ., volumes: [results:/results]}
volumes: {results: {}}
END

# What compose says on the way has times and random names in it.
docker compose build >/dev/null 2>&1
docker compose run --rm -T test sh -c 'echo "$WORD" >>/results/log' 2>/dev/null
docker compose run --rm -T test cat /results/log 2>/dev/null
docker run --rm -v work_results:/results work-test ls /results
docker compose down --volumes 2>/dev/null
echo "volumes: $(docker volume ls --quiet)"
