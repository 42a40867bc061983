"""The operations that models call. interface.py defines them; each subpackage implements them."""
