"""Proving that a patch computes what a module does, on a small copy of the module."""
