"""Running a chain of stages over a pytree. docs/architecture.md follows one step through it."""
