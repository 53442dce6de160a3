"""The errors that commands report as one message, with no traceback."""

__all__ = ["DeviceError", "DivergedError", "LostRankError", "UserError"]


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the remedy."""


class DeviceError(RuntimeError):
    """A kernel did not compile or run on the GPU, or gave a wrong result in the self-check."""


class DivergedError(Exception):
    """Training met several non-finite losses or gradients in a row."""


class LostRankError(Exception):
    """Another process of the job has died, or has not answered in time."""
