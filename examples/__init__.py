"""Programs and rarer layers to read and copy. They are not part of the installed package."""
