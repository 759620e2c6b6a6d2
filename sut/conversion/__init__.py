"""Turning one model into another: from and to the format of `transformers`, and into a loop."""
