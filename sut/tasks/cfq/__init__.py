"""Compositional Freebase Questions (Keysers et al., 2020): English to SPARQL."""
