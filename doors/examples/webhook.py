"""A webhook that checks signatures, and replies in capitals. Usage: webhook.py PORT SECRET_FILE

It needs the library of the Standard Webhooks project: pip install standardwebhooks
"""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from standardwebhooks.webhooks import Webhook, WebhookVerificationError

SIGNATURES = Webhook(Path(sys.argv[2]).read_text().strip())


class Hook(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            order = SIGNATURES.verify(body, dict(self.headers))
        except WebhookVerificationError:
            self.send_error(401)
            return
        self.send_response(200)
        self.end_headers()
        self.wfile.write(order["item"].upper().encode())


HTTPServer(("127.0.0.1", int(sys.argv[1])), Hook).serve_forever()
