"""OpenAI's models API. A key learns only of the models that it may use."""

import time

from fastapi import APIRouter, Request

from ...api.errors import NotFound
from ...api.messages import plain
from ...protos.v1.api_pb2 import ModelStatus
from ..models import ModelState
from ..service import Service
from .errors import ModelNotFound


def find_model(service: Service, http: Request, name: str) -> ModelState:
    """Return the model that a caller means by a name, or raise OpenAI's error."""
    try:
        return service.models.find(name, http.state.caller)
    except NotFound as error:
        raise ModelNotFound(str(error)) from None


def model_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1/models", tags=["models"])
    started_at = int(time.time())

    def card(status: ModelStatus) -> dict[str, object]:
        return {
            "id": status.name,
            "object": "model",
            "created": started_at,
            "owned_by": "quadtone",
            **plain(status),
        }

    @routes.get("")
    async def list_models(http: Request) -> dict[str, object]:
        """Each model, with its options, defaults and state. The default model is first."""
        caller = http.state.caller
        cards = []
        if service.models.visible_to(caller):
            cards = [card(status) for status in service.info(caller, "").models]
        return {"object": "list", "data": cards}

    @routes.get("/{name:path}")
    async def get_model(http: Request, name: str) -> dict[str, object]:
        model = find_model(service, http, name)
        statuses = service.info(http.state.caller, model.name).models
        return card(next(status for status in statuses if status.name == model.name))

    return routes
