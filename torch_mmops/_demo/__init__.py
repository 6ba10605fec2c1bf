"""The parts of `python -m torch_mmops`. Only `model` needs transformers."""
