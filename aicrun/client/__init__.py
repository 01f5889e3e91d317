"""Where the user has typed the command: starting a run or a step, showing it, and passing a cancel on."""
