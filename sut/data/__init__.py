"""Token arrays and batches."""
