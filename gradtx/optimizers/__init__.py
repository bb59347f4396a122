"""Complete optimizers. Each lists the stages that it chains, which hold all the arithmetic."""
