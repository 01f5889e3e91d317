"""--per-node: what the ranks of one job, and its session, tell each other through the record."""
