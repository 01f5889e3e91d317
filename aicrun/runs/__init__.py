"""What the head node and the compute node share: watching, judging, the job script and the teardown."""
