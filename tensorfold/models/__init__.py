"""Checkpoints, how they split across ranks, and the families that compute them."""
