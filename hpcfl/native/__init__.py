"""Kernels in C for the CPU, and the thin Python that hands them tensors. All are optional."""
