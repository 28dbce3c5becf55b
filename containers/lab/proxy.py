"""The lab's HTTP proxy. It stands for the way out, so a request for any of the lab's own hosts is a mistake.

It passes nothing on. It answers for one outside site, and writes each mistake into a file.
"""

import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

OUTSIDE = "outside.invalid"
#: An address, or a name with no domain.
OWN_HOST = re.compile(r"[\d.]+|[^.]*")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        host = urlsplit(self.path if "//" in self.path else f"//{self.path}").hostname or ""
        if OWN_HOST.fullmatch(host):
            with open(sys.argv[3], "a") as mistakes:
                print(self.client_address[0], self.requestline, file=mistakes)
        self.send_response(200 if host == OUTSIDE else 502)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_CONNECT = do_DELETE = do_HEAD = do_POST = do_PUT = do_GET


if __name__ == "__main__":
    ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Handler).serve_forever()
