"""The gate: a socket in front of the engine's, so that every client meets the fence, and not only command lines."""
