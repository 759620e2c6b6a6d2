"""Logical inference (Bowman, Manning and Potts, 2015): how two formulas relate."""
