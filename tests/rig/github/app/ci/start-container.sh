#!/bin/sh -e
docker rm -f ci >/dev/null 2>&1 || true
docker run -d --name ci --device /dev/kfd --device /dev/dri -v "${GITHUB_WORKSPACE:-$PWD}:/checkout" -w /checkout \
    rig/rocm sleep 600 >/dev/null
