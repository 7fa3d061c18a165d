"""An HTTP port on the gateway's event loop."""

import asyncio
from typing import Any

import uvicorn

from ..protos.transport import listen


class HttpServer:
    """Serves an ASGI application from the moment that it is made."""

    def __init__(self, app: Any, host: str, port: int) -> None:
        listener = listen(host, port)  # here, because uvicorn would exit the process if the port were taken
        config = uvicorn.Config(app, lifespan="off", log_config=None, access_log=False, timeout_graceful_shutdown=1)
        self._server = uvicorn.Server(config)
        self._task = asyncio.create_task(self._server.serve([listener]))

    async def stop(self) -> None:
        self._server.should_exit = True
        await self._task
