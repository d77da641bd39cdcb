"""The tuned-epyc command."""
