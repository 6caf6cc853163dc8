class InputError(ValueError):
    """A file or folder cannot be used. The message names it and the cause, in one line."""
