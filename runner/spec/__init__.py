"""Drafters: they guess the next tokens, which the following step verifies."""
