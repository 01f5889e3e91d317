#!/bin/bash
# needs: compose
# bake builds a base and an image on top of it, and then fails.
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1
set -e

cat >compose.yaml <<'YAML'
services:
  base:
    image: base
    build: {network: none, dockerfile_inline: "FROM rig/busybox\nRUN $STEP"}
  app:
    image: app
    build: {dockerfile_inline: "FROM base\nCMD cat /word"}
YAML

export STEP="echo built >/word"
docker buildx bake --progress quiet base >/dev/null
docker buildx bake --progress quiet app >/dev/null
STEP="exit 3" docker buildx bake --progress quiet base 2>&1 | grep -o 'exit code: 3' | sort -u
docker run --rm --pull never app
docker images --format '{{.Repository}}:{{.Tag}}' | grep -E '^(app|base)' | sort
docker rmi app base >/dev/null
