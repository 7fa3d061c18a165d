"""Assembles the HTTP application from the guard, the API's routes and the page.

A request first passes `guard.py`. Its route, in `images.py`, `videos.py` or `jobs.py`, has
`translate.py` turn the body into a GenerateRequest, and hands that to the service or the jobs.
"""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, JSONResponse
from starlette.staticfiles import StaticFiles

from ...api.config import Config
from ..credentials import Credentials
from ..jobs.queue import Jobs
from ..loras.manager import LoraManager
from ..service import Service
from .errors import ErrorBody, error_response, from_validation_errors, status_response
from .fields import Fields
from .guard import Guard
from .images import image_routes
from .info import info_routes
from .jobs import job_routes
from .loras import lora_routes
from .models import model_routes
from .videos import video_routes

STATIC = Path(__file__).parent / "static"
ERROR_RESPONSES: dict[int | str, dict[str, object]] = {
    "4XX": {"model": ErrorBody, "description": "An error"},
    "5XX": {"model": ErrorBody, "description": "An error"},
}


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Add the request body's schema to the OpenAPI document.

        FastAPI does not know it: the routes read their own bodies, to treat JSON and forms alike.
        """
        document = super().openapi()
        schema = Fields.model_json_schema(ref_template="#/components/schemas/{model}")
        schema["required"] = ["prompt"]
        schemas = document["components"]["schemas"]
        schemas.update(schema.pop("$defs"))
        schemas["Fields"] = schema
        return document


def make_app(
    service: Service,
    jobs: Jobs,
    loras: LoraManager,
    credentials: Credentials,
    config: Config,
    grpc_port: int,
) -> FastAPI:
    app = _App(
        title="Quadtone",
        version=version("quadtone"),
        docs_url=None,  # these two pages load their scripts from other sites
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.add_middleware(Guard, service, credentials, config)

    @app.exception_handler(RequestValidationError)
    async def on_invalid_parameter(_: Request, error: RequestValidationError) -> JSONResponse:
        return error_response(from_validation_errors(error.errors()))

    @app.exception_handler(HTTPException)
    async def on_http_error(_: Request, error: HTTPException) -> JSONResponse:
        return status_response(error.status_code, error.detail, error.headers)

    @app.exception_handler(Exception)
    async def on_unexpected_error(_: Request, error: Exception) -> JSONResponse:
        headers = {"x-should-retry": "false"}
        return status_response(500, "the server failed; its log says why", headers)

    dependencies = []
    if credentials.required:
        # This only puts the token in the OpenAPI document. The guard checks it.
        dependencies.append(Depends(HTTPBearer(auto_error=False)))
    routers = [
        image_routes(service),
        video_routes(service, jobs),
        job_routes(service, jobs),
        lora_routes(service, loras),
        model_routes(service),
        info_routes(service, grpc_port),
    ]
    for router in routers:
        app.include_router(router, responses=ERROR_RESPONSES, dependencies=dependencies)

    @app.get("/health", tags=["server"], responses={503: {"description": "Loading or draining"}})
    async def health() -> JSONResponse:
        if service.ready:
            return JSONResponse({"ready": True})
        return JSONResponse({"ready": False}, status_code=503)

    app.add_route("/", lambda _: FileResponse(STATIC / "index.html"))
    app.mount("/static", StaticFiles(directory=STATIC))
    return app
