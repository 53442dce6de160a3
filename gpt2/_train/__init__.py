"""Training: the step, the optimizer, and planning, watching, saving and resuming a run."""
