"""What a person asks about runs, or does to them, from outside: status, cleanup and doctor."""
