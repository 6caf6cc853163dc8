"""Times torchx_ops beside its peers: `python -m benchmarks --help`."""
