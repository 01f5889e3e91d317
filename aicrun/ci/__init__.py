"""GitHub, GitLab and Buildkite: run identity, the step that is being cancelled, annotations and outputs."""
