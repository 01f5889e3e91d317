"""Checks before a run, diagnosis after it, and what each node has done."""
