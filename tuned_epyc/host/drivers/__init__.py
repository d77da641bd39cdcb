"""One driver for each kind of setting."""
