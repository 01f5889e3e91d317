#!/bin/bash
# step.sh main|post: the action's two steps. Inputs arrive as variables, so none is ever read as shell code.
set -euo pipefail

if [[ $1 == post ]]; then
    # The main step notes its aicrun before it starts anything. Later steps may have changed PATH.
    [[ ${STATE_aicrun:-} ]] || exit 0
    "$STATE_aicrun" cleanup --ci-job || echo "::warning title=aicrun::not everything could be cleaned up"
    exit 0
fi

if ! command -v aicrun >/dev/null; then
    PATH=$RUNNER_TEMP/aicrun/bin:$PATH # an earlier step of this job may have installed it
    command -v aicrun >/dev/null || "$(dirname "$0")/../runners/install.sh" "$RUNNER_TEMP/aicrun" >&2
    [[ ${INPUT_MODE:-} != alloc ]] || echo "$RUNNER_TEMP/aicrun/bin" >>"$GITHUB_PATH" # it is the steps' shell
fi
echo "aicrun=$(command -v aicrun)" >>"$GITHUB_STATE"

refuse() { echo "::error title=aicrun::$1"; exit 125; }
case ${INPUT_MODE:=submit} in
submit | run) [[ ${INPUT_RUN:-} ]] || refuse "the input 'run' is empty" ;;
alloc) [[ -z ${INPUT_RUN:-}${INPUT_COLLECT:-} ]] || refuse "alloc takes no 'run' or 'collect': those are its steps'" ;;
*) refuse "mode must be submit, run or alloc" ;;
esac

flags=()
[[ -z ${INPUT_HOST:-} ]] || flags+=("--host=$INPUT_HOST")
[[ -z ${INPUT_GPUS:-} ]] || flags+=("--gpus=$INPUT_GPUS")
[[ -z ${INPUT_STAGE:-} ]] || flags+=("--stage=$INPUT_STAGE")
if [[ ${INPUT_SEND:-} ]]; then
    flags+=("--send=$INPUT_SEND")
elif [[ ${INPUT_REPO:-} ]]; then
    flags+=("--repo=$INPUT_REPO" "--ref=${INPUT_REF:-}")
    if [[ ${INPUT_TOKEN:-} && $INPUT_REPO == "${GITHUB_SERVER_URL:-https://github.com}"/* ]]; then
        export AICRUN_REPO_TOKEN=$INPUT_TOKEN
    fi
fi
unset INPUT_TOKEN
read -rd '' -a names <<<"${INPUT_ENV:-}" || true
flags+=("${names[@]/#/--env=}")
while read -r pattern; do [[ -z $pattern ]] || flags+=("--collect=$pattern"); done <<<"${INPUT_COLLECT:-}"
mapfile -d '' -t options < <(xargs -r printf '%s\0' <<<"${INPUT_OPTIONS:-}")
wait $! # a quote that is never closed must not cut the options short

[[ $INPUT_MODE != alloc ]] || exec aicrun alloc "${flags[@]}" "${options[@]}"
exec aicrun "$INPUT_MODE" "${flags[@]}" "${options[@]}" -- bash -eo pipefail -c "$INPUT_RUN"
