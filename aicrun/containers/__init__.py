"""Containers: the fence and its adapters, the shims, the guard, and a job's images."""
