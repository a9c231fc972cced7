"""Diagnoses a job that nobody watched, from its logs and Flight Recorder dumps."""
