import logging
import time
from pathlib import Path
from typing import Annotated

import typer

from .flags import MODEL_HELP, ModelFlags, flag
from .signals import Terminated

log = logging.getLogger(__name__)


def serve(
    model_flags: ModelFlags,
    model: Annotated[str | None, typer.Argument(help=MODEL_HELP, show_default=False)] = None,
    host: Annotated[str | None, flag("Address to listen on. Default: 127.0.0.1.", "ADDRESS")] = None,
    port: Annotated[int | None, flag("Default: 50051. 0 takes a free one.", "N")] = None,
    metrics_port: Annotated[int | None, flag("Serve /metrics and /ready over HTTP.", "N")] = None,
    token_file: Annotated[Path | None, flag("Require this bearer token. QUADTONE_TOKEN also gives it.", "FILE")] = None,
    tls_cert: Annotated[Path | None, flag("Certificate chain, in PEM.", "FILE")] = None,
    tls_key: Annotated[Path | None, flag("Its private key, in PEM.", "FILE")] = None,
    allow_unauthenticated: Annotated[
        bool | None, flag("Listen beyond loopback with no token.", None, "--allow-unauthenticated")
    ] = None,
    log_prompts: Annotated[bool | None, flag("Put prompts in the log.", None, "--log-prompts")] = None,
) -> None:
    """Serve a model over gRPC. SIGTERM finishes the accepted requests first; Ctrl-C stops at once."""
    from ..gateway.server import Credentials, check_ports

    config = model_flags.to_config(
        model=model,
        host=host,
        port=port,
        metrics_port=metrics_port,
        token_file=token_file,
        tls_cert=tls_cert,
        tls_key=tls_key,
        allow_unauthenticated=allow_unauthenticated,
        log_prompts=log_prompts,
    )
    credentials = Credentials.read(config)
    check_ports(config)
    logger = logging.getLogger("quadtone")
    logger.setLevel(min(logger.level, logging.INFO))

    from ..cluster.launch import check_model, launch

    info = check_model(config)
    with launch(config, info, credentials) as deployment:
        try:
            deployment.wait_ready(lambda topology: log.info("%s", "; ".join(topology.notices) or "starting"))
            log.info("Serving %s on %s", info.name, deployment.address)
            while True:
                deployment.check()
                time.sleep(0.5)
        except Terminated:
            log.info("Draining")
            deployment.drain()
        except KeyboardInterrupt:
            log.info("Stopping")
