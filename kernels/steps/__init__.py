"""The step in eager PyTorch and in Triton, and the trials that compare back ends."""
