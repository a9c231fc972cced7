"""Runs inside ranks and on their hosts. Standard library only, and it never imports torch."""
