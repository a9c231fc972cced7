"""Tells people about incidents: where to, in what words, and until it has arrived."""
