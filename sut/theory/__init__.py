"""Hand-set constructions and checkers. `docs/theory.md` describes them."""
