"""What the hardware is and what it can do: targets, peaks, bounds and the state of a GPU."""
