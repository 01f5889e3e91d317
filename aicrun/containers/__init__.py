"""The fence round a container, the adapters that apply it, the shims and the guard."""
