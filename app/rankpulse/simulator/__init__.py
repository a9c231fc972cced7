"""Plays training jobs that do not exist, over the real protocol."""
