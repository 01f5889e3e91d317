"""On the head node: runs that take steps, and the steps that are sent into them."""
