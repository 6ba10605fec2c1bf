"""Patches for the layers that act on each token alone: norms, rotary embeddings and MLPs."""
