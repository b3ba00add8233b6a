"""Clients behind an HTTP proxy."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.deployment.lab import all_exit, free_port, steered


@contextmanager
def refusing_proxy(status):
    class Handler(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            self.send_error(status)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


def test_a_proxy_that_refuses_is_named_and_no_proxy_goes_round_it(lab):
    def client(proxy, *words, no_proxy=""):
        url = f"http://user:secret@{proxy}"
        return lab.client(0, *words, http_proxy=url, https_proxy=url, no_proxy=no_proxy)

    server = lab.server(*steered(1, "rounds=1"))
    server.says("waiting for 1")
    with refusing_proxy(403) as forbidding, refusing_proxy(503) as failing:
        dead = f"127.0.0.1:{free_port()}"
        for status, cause, proxy, party in [
            (2, "status 403", forbidding, client(forbidding, "--patience", 5)),
            (1, "status 503", failing, client(failing, "--patience", 0.2)),
            (1, "Connection refused", dead, client(dead, "--patience", 0.2)),
        ]:
            party.exits(status, rf"{cause}.*the proxy {proxy} \(https_proxy\).*add 127.0.0.1 to no_proxy")
            assert "secret" not in party.log
        all_exit(client(forbidding, no_proxy="example.org, 127.0.0.0/8"), server)
