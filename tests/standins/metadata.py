"""Compute Engine's metadata server."""

import contextlib
import http.server
import json
import threading


@contextlib.contextmanager
def metadata_server(instance, *, hang=False):
    """Yields the server, with `host` for GCE_METADATA_HOST and the `requests` that it has had."""
    closing = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            if hang:
                closing.wait()
                return
            self.send_response(200 if self.headers["Metadata-Flavor"] == "Google" else 403)
            self.end_headers()
            self.wfile.write(json.dumps(instance).encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.host, server.requests = f"127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            closing.set()
            server.shutdown()
