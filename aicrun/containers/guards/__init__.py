"""The guard: a container that removes a run's others once its exec, or its job, is gone."""
