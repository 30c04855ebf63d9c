"""The server's log: the startup summary, a line for each request, and throughput. It never has a request's text."""

import logging

from pagemill.server.settings import Settings


def start_logging(settings: Settings, notices: list[str]) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for name, level in (("pagemill", settings.log_level.upper()), ("uvicorn", "ERROR")):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)
    # The line that says where the server is listening is logged at every log level.
    logging.getLogger("pagemill.ready").setLevel("INFO")
    for notice in notices:
        logging.getLogger("pagemill").warning(notice)
