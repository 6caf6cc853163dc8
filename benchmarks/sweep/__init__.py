"""Every op and module beside plain PyTorch, on inputs drawn at random."""
