"""Pure decisions: from a Machine and options to a Plan, with no I/O."""
