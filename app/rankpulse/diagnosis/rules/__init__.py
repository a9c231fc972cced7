"""One file a rule. Each has `find(world, waits, now)`, which gives a verdict or None."""
