"""Trial runs on the first batch, which choose each parameter's method and prove it."""
