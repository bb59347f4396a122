"""Trees of leaves and chains of stages: checks, planning, and the layout of the state."""
