"""Hand-set constructions and checkers. `docs/` has a page for each result."""
