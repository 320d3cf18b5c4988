import errno
import os
import socket

from oodlab.errors import OodlabError, require_in_range


def open_listener(host: str, port: int) -> socket.socket:
    """Return a listening socket. Its clients wait in the backlog until a server accepts them."""
    require_in_range("--port", port, 0, 2**16)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise OodlabError(f"Port {port} on {host} is in use. Stop its server, or give another --port.") from error
        cause = (
            os.strerror(error.errno) if error.errno and error.errno in errno.errorcode else "the host name is unknown"
        )
        raise OodlabError(f"Cannot listen on --host {host} --port {port}: {cause}.") from error
    # asyncio sets this only on sockets that name their protocol. Without it, each response is delayed by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
