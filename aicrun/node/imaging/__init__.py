"""exec's side of --in-image: for its own command, and for the steps of an allocation."""
