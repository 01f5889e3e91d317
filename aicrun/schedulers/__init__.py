"""Who owns which GPUs, and how to submit, look up and cancel a job: Slurm, SPUR, pods and plain hosts."""
