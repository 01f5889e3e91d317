"""SPUR, which looks like Slurm from afar."""
