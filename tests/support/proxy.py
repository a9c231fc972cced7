"""A proxy for a server that records what agents post, and can play a release before briefs."""

import contextlib
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        proxy, raw = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        body = json.loads(gzip.decompress(raw) if self.headers["Content-Encoding"] else raw)
        proxy.bodies.append(body)
        if is_old := proxy.is_old:  # It ignores the keys that it does not know.
            body = {key: body[key] for key in ("clock", "reports") if key in body}
        reply = proxy.target.http.post(self.path, json=body)
        answer = reply.json()
        if is_old:
            answer = {
                key: answer[key] for key in ("interval", "receipts", "error") if key in answer
            }
        with contextlib.suppress(OSError):
            self.send_response(reply.status_code)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def recording(server, is_old=False):
    """Yield a proxy with its `url`, the `bodies` posted to it, and a changeable `is_old`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as proxy:
        proxy.target, proxy.is_old, proxy.bodies = server, is_old, []
        proxy.url = f"http://127.0.0.1:{proxy.server_port}"
        threading.Thread(target=proxy.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
