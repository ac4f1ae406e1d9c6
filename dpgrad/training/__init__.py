"""The run, which owns each step from draw to update, and the loader and optimizer that are its faces."""
