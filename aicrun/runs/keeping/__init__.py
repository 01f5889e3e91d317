"""What outlasts a run, and for how long: images, artifacts, and what a record must forget."""
