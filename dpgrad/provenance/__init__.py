"""Ties a privacy report to its model: to the `weights` that it is about, and to `earlier` training.

Nothing here needs torch, so the command can plan with it.
"""
