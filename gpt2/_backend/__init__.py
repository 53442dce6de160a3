"""The kernels as the model sees them: their interface, choosing them, and tuning their tiles."""
