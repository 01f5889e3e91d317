#!/bin/bash
# actions/download-artifact
set -euo pipefail
mkdir -p "${INPUT_PATH:=.}"
cp -RT "$HOME/artifacts/$INPUT_NAME" "$INPUT_PATH"
