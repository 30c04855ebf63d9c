"""The listening socket. It is opened before the model loads, so that a busy port is found at once."""

import errno
import socket
import ssl

from pagemill.engine.errors import StartupError
from pagemill.server.settings import Settings

BACKLOG = 4096
UNRESPONSIVE_CLIENT_MS = 600_000


def listen(settings: Settings) -> socket.socket:
    """Opens the listening socket.

    Connections made while the model loads wait in the backlog, and are answered when it is ready.
    """
    check_tls(settings)
    host, port = settings.host, settings.port
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::")
    except (OSError, ValueError, TypeError) as error:
        number = getattr(error, "errno", None)
        if number == errno.EADDRINUSE:
            raise StartupError(f"Port {port} is in use. Stop what uses it, or choose another with --port.") from None
        if number == errno.EACCES:
            raise StartupError(f"Port {port} needs privileges. Choose one above 1023 with --port.") from None
        raise StartupError(f"{host!r} is not an address of this machine. Try --host 127.0.0.1 or 0.0.0.0.") from None
    # Connections inherit these: the kernel drops a client that has vanished, or has read nothing for ten minutes.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNRESPONSIVE_CLIENT_MS)
    return listener


def check_tls(settings: Settings) -> None:
    if not settings.ssl_certfile:
        if settings.ssl_keyfile:
            raise StartupError("--ssl-keyfile needs --ssl-certfile. Name the certificate too.")
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, "")
    except OSError as error:
        raise StartupError(
            f"The TLS certificate cannot be loaded ({error.strerror}). "
            "--ssl-certfile and --ssl-keyfile must name a matching PEM pair with no passphrase."
        ) from None


def url_of(settings: Settings, port: int) -> str:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    return f"{'https' if settings.ssl_certfile else 'http'}://{host}:{port}"
