"""The errors that commands print as one message, without a traceback."""


class InputError(ValueError):
    """Something that the user supplied cannot be used. The message names the cause and the remedy."""


class BackendError(InputError, RuntimeError):
    """A backend that was asked for by name cannot run the call."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also where an `InputError` was made of it. Only torch's GPU allocator has a type of its own."""
    import torch  # here, so that `lisa --help` does without it

    return error is not None and (
        isinstance(error, MemoryError | torch.OutOfMemoryError)
        or "DefaultCPUAllocator" in str(error)
        or is_out_of_memory(error.__context__)
    )
