"""Importing the run that a whole file describes: its optimizer, and the settings around it."""
