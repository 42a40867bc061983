"""Triton kernels, each beside the function that launches it. None uses atomics or autotuning."""
