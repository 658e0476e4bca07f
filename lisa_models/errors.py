"""The errors that commands print as one message, without a traceback."""


class InputError(ValueError):
    """Something that the user supplied cannot be used. The message names the cause and the remedy."""


class BackendError(InputError, RuntimeError):
    """A backend that was asked for by name cannot run the call."""
