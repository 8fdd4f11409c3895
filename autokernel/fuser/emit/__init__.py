"""Writes a scheduled kernel as C++, Triton or CUDA C++."""
