"""Both ends of a request, with the standard library. Usage: orders.py URL TOKEN_FILE"""

import json
import sys
import uuid
from pathlib import Path
from urllib.request import Request, urlopen

URL, TOKEN = sys.argv[1], Path(sys.argv[2]).read_text().strip()


def api(route: str, body: bytes | None = None, headers: dict[str, str] | None = None) -> bytes:
    """Sends a GET, or a POST if there is a body. An error response raises HTTPError."""
    request = Request(URL + route, body, {"Authorization": f"Bearer {TOKEN}", **(headers or {})})
    with urlopen(request) as response:
        return bytes(response.read())


# The caller. If the response is lost, the call can safely be repeated with the same key.
key = {"Idempotency-Key": str(uuid.uuid4())}
request_id = json.loads(api("/v1/call/orders?priority=high", b"twelve crates", key))["id"]

# The server.
for order in json.loads(api("/v1/queues/orders/receive?timeout=30s&count=10", b"")):
    api(f"/v1/leases/{order['lease']}/reply", f"{order['body']} are on their way".encode())

# The caller again.
print(api(f"/v1/replies/{request_id}?timeout=30s").decode())
