"""The cost of a private step, next to a non-private one and to Opacus."""
