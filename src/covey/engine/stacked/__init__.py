"""The fast engine: a block's clients take their steps together, on the user's unmodified module."""
