"""Stages that choose the step size by evaluating the loss along the update."""
