"""Models that give a vector or scores for a text, in the place of more tokens."""
