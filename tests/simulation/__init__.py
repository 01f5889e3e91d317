"""The real session, follower, teardown and cleanup, on simulated hosts. docs/testing.md is the manual."""
