"""Control files, and the identities in them."""
