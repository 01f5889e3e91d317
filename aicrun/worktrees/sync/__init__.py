"""--sync: keeping a folder on the runner and an allocation's worktree alike. side.py has the protocol."""
