"""Measures what the tuning has achieved on this host."""
