"""Triton kernels for the forms. Each is reached through a `dpgrad.kernels.Kernel`, which tries it first.

Sizes that vary from batch to batch are not specialised on, so that a new length compiles nothing.
"""
