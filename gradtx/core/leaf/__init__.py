"""The optimizer step of one leaf, as a pure function that knows nothing of trees, ids or devices.

A leaf is one array of the parameter tree. A slot is an array that a rule keeps for each leaf, such
as Adam's ``mu``. docs/architecture.md has a glossary of the other terms.
"""
