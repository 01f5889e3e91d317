"""Mirrors, checkouts, and removing them safely."""
