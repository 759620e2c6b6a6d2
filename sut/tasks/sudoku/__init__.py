"""Sudoku, as tagging: a digit for each of 81 cells."""
