"""What the client raises. A failed call is none of these: it is a result."""


class GatewayError(Exception):
    """The base of the errors that concern a whole request."""


class RequestRefused(GatewayError):
    """The gateway would not take the request. `detail` names the field and the cause."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(status, detail)
        self.status = status
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.status}: {self.detail}"


class GatewayUnreachable(GatewayError):
    """No answer could be had in time. Calls may have run, so send the request again under `idempotency_key`."""

    def __init__(self, message: str, idempotency_key: str | None = None) -> None:
        super().__init__(message)
        self.idempotency_key = idempotency_key
