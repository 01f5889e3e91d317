#!/usr/bin/env bash
mkdir -p build
ci/gpus | tee "build/$TARGET.so"
