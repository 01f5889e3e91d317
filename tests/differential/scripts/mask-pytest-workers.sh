#!/bin/bash
# A plugin gives each worker of pytest-xdist a GPU by CUDA's mask, and a Makefile starts the tests.
# needs: hip
#SBATCH --gres=gpu:2
#SBATCH --nodelist=node1

mkdir suite
echo 'def test_it(): assert True' >suite/test_it.py
printf 'test:\n\t@pytest -n 2 -p gpu_workers -p no:cacheprovider suite >/dev/null\n' >Makefile
PYTHONDONTWRITEBYTECODE=1 make test
