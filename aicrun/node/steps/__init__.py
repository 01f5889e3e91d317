"""Beside the command: taking up steps and shells, and running each under an exec of its own."""
