"""Carrying a PyTorch run over: its groups, its moments and its scheduler."""
