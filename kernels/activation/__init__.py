"""Kernels for activations and max pooling."""
