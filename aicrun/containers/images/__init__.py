"""Images: what a job's tags mean, which images it may remove, and how --in-image fetches and ages them."""
