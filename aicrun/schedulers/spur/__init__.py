"""SPUR, a scheduler with Slurm's commands and other ways."""
