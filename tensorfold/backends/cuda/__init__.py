"""The CUDA backend: Triton kernels over torch's memory. Only a rank that has a GPU imports it."""
