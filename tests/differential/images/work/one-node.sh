#!/bin/sh
PATH=$TORCH/bin:$PATH
torchrun \
    --nnodes 1 \
    train.py
