"""The masks that a command gets, and what becomes of them while it runs."""
