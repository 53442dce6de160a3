"""`--minutes`, the dial that chooses a run's settings from its time and its text."""
