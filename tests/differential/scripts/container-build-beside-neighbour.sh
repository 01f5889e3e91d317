#!/bin/bash
# The script builds and tests `app` while a colleague, who does not use aicrun, builds the same tag on the node.
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1
set -e

build() { # build WHOSE CLIENT...
    printf 'FROM rig/busybox\nCMD ["echo", "%s"]\n' "$1" | "${@:2}" build -q -t app - >/dev/null 2>&1
}
colleague=(/usr/bin/docker --host unix:///run/docker.sock)

build theirs "${colleague[@]}"
build ours docker
docker run --rm app
printf 'FROM app\nENV TESTS=1\n' | docker build -q -t app-tests - >/dev/null 2>&1
docker images --format '{{.Repository}}:{{.Tag}}' 'app*' | sort

build theirs "${colleague[@]}"
docker run --rm app >whose.txt
docker run --rm app-tests
"${colleague[@]}" inspect -f '{{.Config.Cmd}}' app
docker rmi app-tests >/dev/null
docker images --format '{{.Repository}}:{{.Tag}}' 'app*'
