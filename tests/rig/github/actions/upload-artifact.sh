#!/bin/bash
# actions/upload-artifact. As there, finding nothing is only a warning, and modes are lost.
set -euo pipefail
shopt -s globstar nullglob
for found in ${INPUT_PATH/#\~/$HOME}; do
    [[ -e $found ]] || continue
    mkdir -p "$HOME/artifacts/$INPUT_NAME"
    [[ ! -d $found ]] || found+=/.
    cp -RL --no-preserve=mode "$found" "$HOME/artifacts/$INPUT_NAME"
done
[[ -d $HOME/artifacts/$INPUT_NAME ]] || echo "::warning::nothing matches $INPUT_PATH"
