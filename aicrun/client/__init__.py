"""The client, where the command was typed. It starts a run or a step, shows it, and passes a cancel on."""
