"""A kernel library: a folder of kernels with their tasks and evidence, and how it is applied to a model."""
