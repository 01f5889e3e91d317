"""The command's own process, its terminal and its signals."""
