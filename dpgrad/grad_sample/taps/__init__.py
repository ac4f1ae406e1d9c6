"""What stands in for a module's `forward`: its rule, or one of the two fallbacks."""
