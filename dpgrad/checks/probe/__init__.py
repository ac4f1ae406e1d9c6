"""Trial runs, which show that a model keeps its records apart, and choose each parameter's method.

Nothing is assumed about where a tensor's records lie. On the first batch, `probe.py` makes a plan in five
parts:

- `survey`: the plain model runs on the whole microbatch and on two parts of it, without dropout, and every
  call is recorded. The dimension that grows with the count holds the records. Rows that were sorted or masked
  by value cannot be followed. A model that cannot take one row gets five.
- `independence`: a record's outputs must be the same in the whole and in its part, and so must the layers'
  inputs in total. A scalar output must be a mean or a sum over the parts. Buffers and weights must not depend
  on them.
- `contagion`: of two records, one is NaN. The other's outputs must not change.
- `methods`: each parameter gets its layer's rule, or else a fallback.
- `verification`: private passes run on two records, with backward seeded by NaN for one. The other's
  gradients must stay finite. A parameter that fails moves to the next method, and the passes repeat.

`plan_cache.py` repeats the first three at steps 2, 4, 8 and so on, and whenever the model has changed. A
model that skips layers by Python's or NumPy's chance is tried under further seeds, until each layer has run.
"""
