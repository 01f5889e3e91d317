"""What runs on the head node: the session that submits, follows and collects, and a client's hold on it."""
