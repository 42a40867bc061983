"""The CPU backend: bindings to the native kernels in kernels/."""
