"""Measures and checks a running server from outside, over HTTP."""
