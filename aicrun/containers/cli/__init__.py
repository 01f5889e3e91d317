"""Adapters for the command lines of Docker, podman, compose and apptainer. Start with `launch.py`."""
