"""--per-node on the nodes: starting a rank on each, and keeping them in step."""
