"""The endpoints, and the uvicorn server that runs them."""

import logging
import signal
import socket
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from oodlab.cli.server.limits import ServerLimits
from oodlab.cli.server.schema import PREDICT_REQUEST_BODY, PREDICT_RESPONSES, Health
from oodlab.cli.server.service import PredictionService
from oodlab.scoring.drift import FALSE_ALARM_RATE
from oodlab.scoring.guard import Guard

log = logging.getLogger(__name__)


def create_app(guard: Guard, limits: ServerLimits, false_alarm_rate: float = FALSE_ALARM_RATE) -> FastAPI:
    service = PredictionService(guard, limits, false_alarm_rate)
    service.scorer.warm_up()
    app = FastAPI(
        title="oodlab",
        version=version("oodlab"),
        lifespan=lambda _: service.scorer.run_in_background(),
        docs_url=None,  # both documentation pages load scripts from a CDN
        redoc_url=None,
    )

    @app.post("/predict", responses=PREDICT_RESPONSES, openapi_extra={"requestBody": PREDICT_REQUEST_BODY})
    async def predict_image(request: Request) -> Response:
        return await service.handle_request(request)

    @app.get("/health")
    async def get_health() -> Health:
        return Health(
            status="ok",
            drift=service.drift_monitor.is_drifting,
            drift_alarm_count=service.drift_monitor.alarm_count,
            false_alarm_rate=false_alarm_rate,
            queue_length=service.queue_length,
        )

    @app.get("/metrics", response_class=PlainTextResponse)
    async def get_metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


def create_server(app: FastAPI) -> uvicorn.Server:
    return uvicorn.Server(uvicorn.Config(app, lifespan="on", ws="none", log_config=None, access_log=False))


def run_server(app: FastAPI, listener: socket.socket) -> None:
    """Serve until SIGTERM or SIGINT, then finish the requests in flight."""
    server = create_server(app)
    # uvicorn raises the signal again after its shutdown, and the default handler would turn that into a failure.
    signal.signal(signal.SIGTERM, server.handle_exit)
    host, port = listener.getsockname()[:2]
    log.info(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}. POST an image file to /predict.")
    server.run([listener])
