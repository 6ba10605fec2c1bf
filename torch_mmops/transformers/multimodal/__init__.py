"""Patches for vision towers, for merging their features into the text, and for multimodal positions."""
