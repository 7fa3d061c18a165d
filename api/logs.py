"""Setting up the log, and making a caller's text safe to print."""

import logging

from .request_ids import REQUEST_ID_HEADER, current_caller_id


class LineFormatter(logging.Formatter):
    """Ends each line that is logged for a request with the id that its caller gave it, if any."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        line = super().formatMessage(record)
        caller_id = current_caller_id()
        if caller_id:
            line += f"; {REQUEST_ID_HEADER} '{caller_id}'"
        return line


def configure_logs(level: int) -> None:
    """Send Quadtone's logs, and no other library's, to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(
        LineFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    )
    logger = logging.getLogger("quadtone")
    logger.handlers = [handler]
    logger.setLevel(level)


def escaped(text: str) -> str:
    """Spell out line breaks, and whatever else could steer a terminal."""
    parts = []
    for character in text:
        if character.isprintable():
            parts.append(character)
        else:
            parts.append(repr(character)[1:-1])
    return "".join(parts)


def one_line(text: str, limit: int) -> str:
    """Escape text, and cut out its middle so that about `limit` bytes are left."""
    if len(text) > 2 * limit:
        text = text[:limit] + text[-limit:]
    data = escaped(text).encode()
    if len(data) > limit:
        data = data[: limit // 2] + b"..." + data[-limit // 2 :]
    return data.decode(errors="ignore")
