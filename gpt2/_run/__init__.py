"""Everything around the step: planning a run, feeding, watching, saving and resuming it."""
