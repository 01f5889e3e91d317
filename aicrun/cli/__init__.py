"""The command line. Each command parses its flags, calls a lower layer, and prints."""
