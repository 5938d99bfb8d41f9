"""Loading a model, running it on a step, and turning its logits into results."""
