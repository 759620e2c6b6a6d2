"""Studies: grids of training runs, each described by a file in `benchmarks/studies`."""
