"""Running a command: worktrees, supervising a process, following a job, teardown."""
