"""Puts the kernels into models that were built without them."""
