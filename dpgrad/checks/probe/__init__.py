"""Trial runs, which show that a model keeps its records apart, and choose each parameter's method."""
