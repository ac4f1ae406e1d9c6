"""The step, in `step.py`, and what `make_private` returns: the module, the optimizer and the loader."""
