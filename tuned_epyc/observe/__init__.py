"""This package looks at the running system, and never changes it."""
