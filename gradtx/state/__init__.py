"""Reading and changing the state outside a step."""
