"""Turns a snapshot into the pictures and tables that people look at. Pure, like diagnosis."""
