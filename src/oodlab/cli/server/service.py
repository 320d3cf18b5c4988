"""The path of one request to /predict: admission, upload, scoring, and the drift test."""

import asyncio
import json
import logging

from fastapi import HTTPException, Request, Response
from starlette.requests import ClientDisconnect

from oodlab.cli.server.batching import BatchScorer
from oodlab.cli.server.limits import ServerLimits
from oodlab.cli.server.metrics import ServerMetrics
from oodlab.cli.server.uploads import UploadReader, create_overload_error
from oodlab.data.io.python_inputs import EncodedImage
from oodlab.errors import summarize_error
from oodlab.scoring.drift import DriftMonitor, format_drift_warning
from oodlab.scoring.guard import Guard, Verdict

log = logging.getLogger(__name__)

CLIENT_DISCONNECTED_STATUS = 499  # nginx's convention; only the metrics see it


class PredictionService:
    """Its state is used only on the event loop's thread, so it needs no lock."""

    def __init__(self, guard: Guard, limits: ServerLimits, false_alarm_rate: float) -> None:
        self.limits, self.queue_length = limits, 0
        self.metrics, self.drift_monitor = ServerMetrics(), DriftMonitor(guard.calibration, false_alarm_rate)
        self.metrics.queue_length.set_function(lambda: self.queue_length)
        self.metrics.drift.set_function(lambda: self.drift_monitor.is_drifting)
        self.upload_reader = UploadReader(limits)
        self.scorer = BatchScorer(guard, round(limits.max_megapixels * 1e6), self.metrics.batch_size.observe)

    async def handle_request(self, request: Request) -> Response:
        with self.metrics.request_seconds.time():
            try:
                verdict = await self._compute_verdict(request)
                status, content, headers = 422 if verdict.verdict == "unreadable" else 200, verdict._asdict(), None
            except HTTPException as error:
                status, content, headers = error.status_code, {"detail": error.detail}, error.headers
            except ClientDisconnect:
                status, content, headers = CLIENT_DISCONNECTED_STATUS, {}, None
            except Exception as error:
                log.exception("A request failed.")
                status, content, headers = 500, {"detail": f"Cannot score the image: {summarize_error(error)}"}, None
        self.metrics.requests.labels(status).inc()
        return Response(json.dumps(content) + "\n", status, headers, "application/json")

    async def _compute_verdict(self, request: Request) -> Verdict:
        """An upload in progress is not in the queue, so slow clients cannot fill it."""
        self._check_queue_length()
        async with self.upload_reader.read_file(request) as file:
            self._check_queue_length()
            self.queue_length += 1
            try:
                verdict = await self._score_until_disconnect(file, request)
            finally:
                self.queue_length -= 1
        self._record_verdict(verdict)
        return verdict

    def _check_queue_length(self) -> None:
        if self.queue_length >= self.limits.max_queue:
            raise create_overload_error(f"its queue holds {self.queue_length} images (--max-queue)")

    async def _score_until_disconnect(self, file: EncodedImage, request: Request) -> Verdict:
        scoring = asyncio.create_task(self.scorer.score_file(file))
        disconnect = asyncio.ensure_future(request.receive())  # the only message that can follow the body
        try:
            await asyncio.wait((scoring, disconnect), return_when=asyncio.FIRST_COMPLETED)
            if not scoring.done():
                raise ClientDisconnect
            return scoring.result()
        finally:
            scoring.cancel()
            disconnect.cancel()

    def _record_verdict(self, verdict: Verdict) -> None:
        self.metrics.record_verdict(verdict)
        was_drifting = self.drift_monitor.is_drifting
        is_drifting = self.drift_monitor.add_verdict(verdict)
        if is_drifting and not was_drifting:
            self.metrics.drift_alarms.inc()
            log.warning(format_drift_warning("recent images", self.drift_monitor.false_alarm_rate))
        elif was_drifting and not is_drifting:
            log.info("The drift alarm has cleared.")
