"""Defaults that `sut --help` names, and so must be known without importing JAX."""

THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.99, 0.999, 1.0)
REPORT_LIMIT = 500  # Examples scored from each split.
REPORT_EXAMPLES = 100  # Examples that a reader can browse.
FIGURE_FORMATS = ("pdf", "svg", "png")
PATTERNS = ("dense", "local", "strided", "fixed", "star", "random")
SHIPPED_MODELS = ("logic-pretrained", "logic-unaided", "sudoku-pretrained")
