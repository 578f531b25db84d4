"""Frozen layers and whole networks on the CPU kernels of csrc/cpu/."""
