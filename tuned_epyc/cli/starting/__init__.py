"""tuned-epyc run starts its command through these modules."""
