"""Loads models and tasks, traces them, cuts their graphs into regions and counts their work."""
