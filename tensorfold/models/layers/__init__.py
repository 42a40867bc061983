"""Layers that families share. Each loads its own rank's rows and returns whole activations."""
