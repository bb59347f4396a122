"""Resuming a PyTorch run: its parameter groups, its optimizer state and its scheduler."""
