"""Working on a head node over SSH: transports, shipping aicrun there, reconnecting, the lease."""
