"""Training on several ranks: summing gradients, pipelines and local steps."""
