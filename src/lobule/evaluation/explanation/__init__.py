"""`lobule explain`: figures of a model's inputs, intermediate tensors and outputs for one case."""
