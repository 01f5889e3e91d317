"""`aicrun doctor`: is this set-up fit to keep the promises, and if not, what mends it."""
