"""Meshes, hosts, and planning for hardware that is not here."""

from sut.parallel.partitioner import Partitioner

__all__ = ["Partitioner"]
