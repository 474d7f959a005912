"""From the options to a model that is ready to train: arguments, kernels, groups and weights."""
