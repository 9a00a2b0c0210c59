"""Attributes errors to a client, or to a lack of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from covey.core import ClientId
from covey.core.memory import is_out_of_memory
from covey.core.references import users_traceback
from covey.errors import ClientError, CoveyError, OutOfMemoryError, RunError


@contextmanager
def blamed_on(client: ClientId, doing: str = "Training") -> Iterator[None]:
    """Adds to an error the id of the client whose code or data raised it."""
    try:
        yield
    except CoveyError as error:
        raise type(error)(f"{doing} client {client!r}: {error}") from error
    except Exception as error:
        if type(error).__name__ == "BdbQuit" or is_out_of_memory(error):  # BdbQuit is the user leaving the debugger
            raise
        if isinstance(error, torch.AcceleratorError):  # the device is now unusable, so this is never skipped
            raise RunError(
                f"{doing} client {client!r} failed on the GPU:\n{users_traceback(error)}\n"
                "Often a label or an index is out of range. With device='cpu' the message is exact."
            ) from error
        raise ClientError(f"{doing} client {client!r} failed:\n{users_traceback(error)}") from error


@contextmanager
def suppress_unless_out_of_memory() -> Iterator[None]:
    """Ends a trial that fails. A lack of memory is still raised, since free memory must not change a run's results."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise


@contextmanager
def needing_memory(doing: object, device: torch.device) -> Iterator[None]:
    """Turns a lack of memory into an error that says what was being done, and what would help."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(
            f"Memory on {device} ran out while {doing}: {str(error).partition('. ')[0] or type(error).__name__}. "
            "Lower the batch size or block, use engine 'sequential' or autocast, or choose a larger device."
        ) from error
