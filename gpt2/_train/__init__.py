"""One training step, its optimizers and the learning-rate schedules."""
