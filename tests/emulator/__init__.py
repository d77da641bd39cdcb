"""Emulated EPYC servers with a real kernel, systemd and TuneD."""
