"""Once the command has ended: why it may have failed, and what outlasts it."""
