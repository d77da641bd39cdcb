"""The running system. Every write to the kernel is in this package."""
