"""Every error in OpenAI's form. Advice about the service's options is left out: clients cannot use it."""

import json
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from ringattn.errors import ContextLengthError, InputError, NotFoundError, RingattnError, RingError

_CODES = {
    401: "invalid_api_key",
    404: "not_found",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    500: "server_error",
    503: "service_unavailable",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(RingattnError):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code or _CODES.get(status, "invalid_request"), param

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        match error:
            case ApiError():
                return error
            case HTTPException():
                return cls(error.status_code, error.detail)
            case ContextLengthError():
                return cls(400, error.message, "context_length_exceeded")
            case NotFoundError():
                return cls(404, error.message)
            case InputError():
                return cls(400, error.message)
            case RingError():
                return cls(503, error.message)
            case RingattnError():
                return cls(500, error.message)
        return cls(500, "The service has failed at this request. Its log says why.")

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return Response(json.dumps(self.body()), self.status, _HEADERS.get(self.status), "application/json")
