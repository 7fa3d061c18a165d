import logging


def configure_logs(level: int) -> None:
    """Send Quadtone's logs, and no other library's, to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("quadtone")
    logger.handlers = [handler]
    logger.setLevel(level)
