"""Reading what earlier releases stored. Each file here undoes one difference.

Raise `FORMAT_VERSION` whenever a run, a checkpoint or an export is written differently.

1. Commits 4830d77 and 93aace8. Their checkpoints name no version.
2. The blocks round the loop are called `prelude` and `coda`.
3. Only parameters that are not frozen have optimiser state. A checkpoint may hold an average.
"""

FORMAT_VERSION = 3
