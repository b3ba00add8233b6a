"""A TCP relay that cuts connections once they are idle, as some firewalls do."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


@contextmanager
def cutting_relay(port, idle):
    """Gives the relay's address, and a list with an entry for each cut."""
    cuts = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
                other = {self.request: server, server: self.request}
                while readable := select.select(list(other), [], [], idle)[0]:
                    for end in readable:
                        if not (data := end.recv(1 << 16)):
                            return
                        other[end].sendall(data)
                cuts.append(self.client_address)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{relay.server_address[1]}", cuts
        finally:
            relay.shutdown()
