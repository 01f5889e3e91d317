"""Slurm, through its client commands or through pyslurm."""
