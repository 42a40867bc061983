"""Errors whose message is meant for the user: the cause, then the remedy."""


class TensorFoldError(Exception):
    """The base of every error that TensorFold raises on purpose."""


class StartError(TensorFoldError):
    """The model can't be served with this checkpoint, these settings or this machine."""


class SettingsError(StartError, ValueError):
    """A setting is out of range, or contradicts another."""


class RequestError(TensorFoldError, ValueError):
    """A request is at fault. `field` names where."""

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.code = code


class UnavailableError(TensorFoldError):
    """The request was sound, but the engine isn't running or lost a rank."""


class QueueFullError(UnavailableError):
    """Too many requests are waiting. Trying again later may work."""
