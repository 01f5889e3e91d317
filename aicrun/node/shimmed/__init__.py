"""What runs in place of the docker, sbatch, srun, salloc or scancel that a script calls."""
