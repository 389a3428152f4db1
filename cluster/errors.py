"""Errors that print as a message. Anything else is a bug, and keeps its traceback."""


class QuantfleetError(Exception):
    """The job failed for a reason that the message explains."""

    exit_code = 1


class InputError(QuantfleetError):
    """A flag, recipe, model, data file or setting is wrong. Trying again will not help."""

    exit_code = 2


class StoreError(QuantfleetError):
    """The store refused a read or a write."""


class MissingKey(StoreError):
    """The store has nothing under that key."""


class Unavailable(QuantfleetError):
    """A server did not answer. Another try may work."""


class OutOfMemory(Unavailable):
    """A task ran out of memory. Another try asks for more."""


class DamagedBlob(StoreError):
    """A blob is gone or does not match its digest. Whatever made it must run again."""

    def __init__(self, sha256: str) -> None:
        super().__init__(sha256)
        self.sha256 = sha256

    def __str__(self) -> str:
        return (
            f"Blob {self.sha256} is missing or keeps coming back damaged. "
            "Check the store's disks, then run the same command again."
        )
