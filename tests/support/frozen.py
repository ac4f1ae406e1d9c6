"""Importing it keeps what is imported so far from the garbage collector, which would walk it often."""

import gc

gc.freeze()
