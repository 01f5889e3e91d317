#!/bin/bash
# actions/cache. A key is saved once, by the post step, and files come back with their old times.
set -euo pipefail
entry=$HOME/caches/$INPUT_KEY folder=${INPUT_PATH/#\~/$HOME}

main() {
    [[ -d $entry ]] || return 0
    mkdir -p "$folder"; cp -aT "$entry" "$folder"
    echo cache-hit=true >>"$GITHUB_OUTPUT"
}

post() {
    [[ ! -d $entry ]] || return 0
    if [[ -d $folder ]]; then cp -aT "$folder" "$entry"; else echo "::warning::there is no $INPUT_PATH to save"; fi
}

"$1"
