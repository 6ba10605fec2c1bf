"""Patches for what follows the language model: its head and its loss."""
