"""The gate: a socket in front of the engine's, at which every client meets the fence. Start with `server.py`."""
