"""The errors that a command prints as one sentence."""


class DeltafinError(Exception):
    """Something the user can put right. The message is one sentence with the cause and the fix."""


class InputError(DeltafinError):
    """A request that cannot be served as written. `field` names the part at fault, for API clients."""

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.code = code


class DeadEnd(DeltafinError):
    """A constrained reply cannot go on from the tokens that it has."""


class DeviceAborted(DeltafinError):
    """The system stopped work on the GPU, so no result since the last `Backend.confirm` can be trusted."""


class Cancelled(Exception):
    """Work stopped because its caller asked for that."""


def is_out_of_memory(error: Exception) -> bool:
    """torch reports a failed allocation as a RuntimeError, on the CPU and on both kinds of GPU."""
    exhausted = isinstance(error, RuntimeError) and any(w in str(error) for w in ("can't allocate", "out of memory"))
    return exhausted or isinstance(error, MemoryError)
