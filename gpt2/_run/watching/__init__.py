"""Watching a run: its report, validations, samples, monitors, logs and warnings."""
