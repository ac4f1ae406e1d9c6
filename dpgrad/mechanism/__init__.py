"""The privacy argument. In the order in which a step meets them:

- `sampling` puts each unit in a logical batch with a known probability. A unit is a record, or one of the
  `users`.
- `shares` puts all that a unit brings into one microbatch of one rank, if need be with no other unit.
- `clipping` bounds each unit's gradient, and `clipped_sum` adds each microbatch of one logical batch once.
- `release` has the ranks confirm their `agreement`, records the step in the `ledger`, adds `noise`, and
  only then makes a gradient. Correlated noise also needs `Cyclic` sampling, and admits its batches only in
  order.

`randomness` holds the key. Nothing here knows about layers, hooks or loops.
"""
