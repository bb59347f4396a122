"""Running a chain of stages over a pytree: input checks, planning, and the layout of the state.

Terms that these modules share:

- A *leaf* is one parameter array, and a *flow* holds the leaves with their updates so far.
- A *stage* is one link of a chain. A *slot* is an array that a stage keeps for each leaf.
- A *run* is a sequence of adjacent rules, which share one pass over each leaf.
- A row is *idle* in a step whose sparse gradient skips it. Under *catch-up* the row then *lags*
  until it makes up the missed steps, and a *flush* makes every row do so.
"""
