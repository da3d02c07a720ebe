"""An ordinary HTTP service. All it knows of Postern is one header, which names the caller."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer

STOCK = {"hats": 12, "scarves": 4}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.answer(200, STOCK)

    def do_POST(self) -> None:
        item = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if not STOCK.get(item):
            self.answer(409, {"error": "out of stock"})
            return
        STOCK[item] -= 1
        self.answer(201, {"reserved": item, "for": self.headers["Postern-Caller"], "left": STOCK[item]})

    def answer(self, status: int, content: object) -> None:
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", 0), Handler)
    print(f"serving on 127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
