"""Times each op beside a plain copy and its PyTorch peers. Run `python -m benchmarks --help`."""
