"""The parts of the OpenAPI schema that FastAPI cannot infer from the endpoints."""

from typing import Any, get_type_hints

from pydantic import BaseModel, Field, create_model

from oodlab.scoring.guard import Verdict

_VERDICT_FIELDS: dict[str, Any] = get_type_hints(Verdict)
VerdictModel = create_model("Verdict", **_VERDICT_FIELDS)


class Error(BaseModel):
    detail: str


class Health(BaseModel):
    status: str = Field(description="Always 'ok', also during drift, which a restart would not fix")
    drift: bool = Field(description="Whether recent images have too many low p-values")
    drift_alarm_count: int
    false_alarm_rate: float = Field(description="The probability that independent ID images ever raise an alarm")
    queue_length: int


_FILE_SCHEMA = {"type": "string", "format": "binary"}
PREDICT_REQUEST_BODY = {
    "description": "One image file",
    "required": True,
    "content": {
        "application/octet-stream": {"schema": _FILE_SCHEMA},
        "multipart/form-data": {"schema": {"type": "object", "properties": {"file": _FILE_SCHEMA}}},
    },
}
PREDICT_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"model": VerdictModel, "description": "The verdict is known or unknown"},
    400: {"model": Error, "description": "The form is malformed, or does not have exactly one file"},
    408: {"model": Error, "description": "The upload timed out"},
    413: {"model": Error, "description": "The body is over the size limit"},
    422: {"model": VerdictModel, "description": "The verdict is unreadable, and `reason` gives the cause"},
    500: {"model": Error, "description": "The model failed on this image"},
    503: {"model": Error, "description": "The queue or the upload buffer is full"},
}
