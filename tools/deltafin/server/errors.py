"""A failure with its HTTP status. Each dialect gives it a shape."""

from collections.abc import Mapping

from deltafin.errors import InputError

TOO_LARGE = "request_too_large"
NO_RETRY = {"x-should-retry": "false"}  # or the SDKs send the request twice more


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param
        self.headers = dict(headers or {})

    @classmethod
    def of_input(cls, error: InputError) -> "ApiError":
        return cls(413 if error.code == TOO_LARGE else 400, str(error), error.code, error.field)
