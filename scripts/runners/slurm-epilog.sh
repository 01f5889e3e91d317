#!/bin/bash
# An optional Slurm Epilog, for sites that forbid the guard: removes the containers of the job that has ended.
# It calls no Slurm command, as an epilog must not, and always exits 0, or Slurm would drain the node.
PATH=/usr/local/bin:/usr/bin:/bin
[[ ${SLURM_JOB_ID:-} && ${SLURM_JOB_UID:-} && ${SLURM_CLUSTER_NAME:-} ]] || exit 0

labels=("job=$SLURM_JOB_ID" "uid=$SLURM_JOB_UID" "cluster=$SLURM_CLUSTER_NAME" scheduler=slurm)
filters=("${labels[@]/#/--filter=label=aicrun.}")
for engine in docker podman; do
    command -v $engine >/dev/null || continue
    timeout 60 $engine ps --all --quiet "${filters[@]}" | xargs -r timeout 60 $engine rm --force --volumes
    timeout 60 $engine network ls --quiet "${filters[@]}" | xargs -r timeout 60 $engine network rm
done
exit 0
