"""--in-image: getting an image onto a node, running a command in it, and removing it again."""
