"""What a Python tool raises to tell the gateway how it failed."""


class _DeliberateError(Exception):
    def __init__(self, message: str = "", *, may_have_run: bool = False) -> None:
        super().__init__(message)
        self.may_have_run = may_have_run


class ToolError(_DeliberateError):
    """A refusal for the model to read. It promises that nothing was done, unless `may_have_run` is true."""


class TransientError(_DeliberateError):
    """A temporary fault: try again. It promises that nothing was done, unless `may_have_run` is true."""
