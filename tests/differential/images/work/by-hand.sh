#!/bin/sh
# Run this torchrun as one of srun's tasks.
exec "$@" --node-rank "$SLURM_NODEID" train.py
