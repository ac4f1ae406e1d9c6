"""The privacy argument. In the order in which a step meets them:

- `sampling` puts each unit in a draw with a known probability, and in one row of one microbatch.
- `clipping` bounds each row's gradient, and `clipped_sum` adds each microbatch of one draw once.
- `release` has the ranks confirm their `agreement`, records the step in the `ledger`, adds `noise`, and
  only then makes a gradient.

`randomness` holds the key. Nothing here knows about layers, hooks or loops.
"""
