"""The transformation protocol, rules and their slots, and the engine that runs them."""
