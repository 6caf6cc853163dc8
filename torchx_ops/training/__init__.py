"""The training loop, and trained models on disk."""
