"""What a checkpoint holds, and how it lies on disk."""

from dpgrad.checkpoint.contents import load, save
from dpgrad.checkpoint.disk import Source

__all__ = ["Source", "load", "save"]
