"""Steps: commands that are sent into a run while it goes on. The head node and the job meet in a folder."""
