"""The error that start-up shows to the user as it is."""


class SetupError(Exception):
    """A model, option or machine that can't work. The message names the cause."""
