"""What runs beside the command: exec, its watchdog, and the far end of the shims."""
