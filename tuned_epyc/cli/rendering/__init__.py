"""The commands print their results through these modules."""
