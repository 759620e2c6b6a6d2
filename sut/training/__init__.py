"""Losses, the update, and the loop that runs, logs and saves it."""
