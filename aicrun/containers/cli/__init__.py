"""Adapters that put the fence into the command lines of Docker, podman, compose and apptainer."""
