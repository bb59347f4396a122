"""Reads and changes an optimizer's state outside a training step.

These terms recur. A stage is one transformation in a chain. A slot is an array that a stage keeps
for each parameter, such as Adam's ``mu``. With ``catch_up=True``, a row that sparse gradients skip
lags: the momentum and weight decay of the steps that it missed are applied when it is next touched,
or by ``flush``. The clock, the state's ``catch_up`` entry, tracks that with a timestamp for each
row and a history of recent steps for each leaf. docs/state.md describes the layout and its earlier
formats.
"""
