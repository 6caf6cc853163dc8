"""One file for each op: its function, composite, fake kernel and gradient."""
