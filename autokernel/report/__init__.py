"""Shows a run's results."""
