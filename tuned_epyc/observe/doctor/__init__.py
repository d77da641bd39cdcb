"""Finds what on a host works against the tuning. It only reads."""
