"""What GPUs the machine has, and how to show a process some of them."""
