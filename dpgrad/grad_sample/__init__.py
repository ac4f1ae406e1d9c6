"""Each record's gradient, from a model's ordinary forward and backward passes. Privacy is not its job.

A `plan` says how each parameter gets its gradient. During a `call` of the model, the `taps` carry that out,
and leave the forms in a `batch`.
"""
