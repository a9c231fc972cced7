"""A small process beside a host's ranks. It reports what a dead or frozen rank cannot."""
