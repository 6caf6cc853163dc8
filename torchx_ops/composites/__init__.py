"""Layers in plain PyTorch. They have no kernel of their own, and run on any device."""
