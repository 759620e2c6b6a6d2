"""The fixed vocabulary of the logic task."""

from sut.tasks.logic.formulas import LABELS, OPERATORS, VARIABLES

# Stored runs depend on this order. Labels come first, so a label's id is also its class.
TOKENS = (*LABELS, "<start>", "<sep>", "(", ")", *OPERATORS, *VARIABLES)
IDS = {token: number for number, token in enumerate(TOKENS)}
