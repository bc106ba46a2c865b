"""The C++ kernel for CPUs, and its Python side."""
