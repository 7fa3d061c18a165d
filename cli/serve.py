import logging
import time
from typing import Annotated

import typer

from .flags import MODEL_HELP, ListenFlags, ModelFlags
from .signals import Terminated

log = logging.getLogger(__name__)


def serve(
    model_flags: ModelFlags,
    listen_flags: ListenFlags,
    model: Annotated[str | None, typer.Argument(help=MODEL_HELP, show_default=False)] = None,
) -> None:
    """Serve a model over gRPC and HTTP. SIGTERM finishes the accepted requests first; Ctrl-C stops at once."""
    from ..gateway.credentials import Credentials
    from ..gateway.server import check_ports, check_state_dir
    from ..gateway.slowdowns import slowdowns
    from ..protos.transport import address

    config = model_flags.to_config(model=model, **listen_flags.values)
    credentials = Credentials.read(config)
    check_ports(config)
    check_state_dir(config)
    logger = logging.getLogger("quadtone")
    logger.setLevel(min(logger.level, logging.INFO))

    from ..cluster.launch import check_model, launch

    info = check_model(config)
    with launch(config, info, credentials) as deployment:
        try:
            deployment.wait_ready(lambda topology: log.info("%s", "; ".join(topology.notices) or "starting"))
            for text in slowdowns(deployment.topology.replicas, {}, config.device):
                log.warning("Slow: %s", text)
            log.info("Serving %s on %s", info.name, deployment.address)
            if config.http_port:
                scheme = "https" if credentials.tls else "http"
                log.info("The page and the HTTP API are at %s://%s", scheme, address(config.host, config.http_port))
            while True:
                deployment.check()
                time.sleep(0.5)
        except Terminated:
            log.info("Draining")
            deployment.drain()
        except KeyboardInterrupt:
            log.info("Stopping")
