"""Placement for VMs and other tools, which never becomes a Plan. This package does no I/O."""
