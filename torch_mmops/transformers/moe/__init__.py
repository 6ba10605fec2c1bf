"""Patches for mixtures of experts."""
