"""Saving a run, resuming it, and keeping its folder on several nodes."""
