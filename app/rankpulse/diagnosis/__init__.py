"""Turns a snapshot of a world into verdicts. Pure: no I/O and no clock."""
