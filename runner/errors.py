"""The error that start-up shows to the user as it is."""


class SetupError(Exception):
    """A model, option or machine that can't work. The message names the cause."""


def describe_error(error: BaseException) -> str:
    """Only ours are written to be read without their type."""
    return str(error) if isinstance(error, SetupError) else f"{type(error).__name__}: {error}"
