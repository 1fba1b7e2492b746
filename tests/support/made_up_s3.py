"""A small S3 server in memory, for what MinIO will not do: any key, any refusal, a million objects."""

import hashlib
import re
import sys
import threading
import time
from bisect import bisect_left, bisect_right
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote_plus, unquote

PAGE = 1000


class LoopbackServer(ThreadingHTTPServer):
    request_queue_size = 512
    block_on_close = False

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        if not isinstance(sys.exc_info()[1], ConnectionError):
            raise


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


class MadeUpS3(LoopbackServer):
    """Any bucket holds `objects`, {key: bytes}.

    `gate(request)` may return (status, code, message) to refuse. `etag(data)` makes an object's ETag.
    """

    def __init__(self, objects, page=PAGE, delay=0.0):
        super().__init__(_S3Handler)
        self.objects, self.keys, self.page, self.delay = objects, sorted(objects), page, delay
        self.gate = lambda request: None
        self.etag = lambda data: hashlib.md5(data).hexdigest()
        self.region = "us-east-1"
        self.is_ordered = True
        self.empty_pages = 0  # A listing begins with so many that are empty and truncated.
        self.served = []  # (what, whether the connector asked), for each request let through

    def count(self, what, by_connector=None):
        return sum(each == what and by_connector in (None, by) for each, by in self.served)


class _S3Handler(Handler):
    @property
    def is_connector(self):
        return "s3torchconnector" in self.headers.get("User-Agent", "")

    @property
    def signed_with(self):
        """The access key and the region."""
        match = re.search(r"Credential=([^/]+)/\d+/([^/]+)/", self.headers.get("Authorization", ""))
        return match.groups() if match else (None, None)

    def do_GET(self):
        time.sleep(self.server.delay)
        path, _, query = self.path.partition("?")
        self.key = unquote(path[1:].partition("/")[2])
        if refusal := self.server.gate(self):
            return self._refuse(*refusal)
        what = "head" if self.command == "HEAD" else "get" if self.key else "list"
        self.server.served.append((what, self.is_connector))
        if self.key:
            return self._get()
        body = b"" if what == "head" else self._listing(dict(parse_qsl(query)))
        return self.answer(200, body, {"x-amz-bucket-region": self.server.region})

    do_HEAD = do_GET

    def do_PUT(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        self.key = unquote(self.path[1:].partition("/")[2])
        if refusal := self.server.gate(self):
            return self._refuse(*refusal)
        if self.headers.get("If-None-Match") and self.key in self.server.objects:
            return self._refuse(412, "PreconditionFailed")
        self.server.objects[self.key] = data
        self.server.keys = sorted(self.server.objects)
        return self.answer(200)

    def _refuse(self, status, code, message=""):
        body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
        self.answer(status, body, {"x-amz-bucket-region": self.server.region})

    def _get(self):
        if (data := self.server.objects.get(self.key)) is None:
            return self._refuse(404, "NoSuchKey")
        headers = {"ETag": f'"{self.server.etag(data)}"'}
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return self.answer(200, data, headers)
        start, stop = int(span[1]), min(int(span[2]) + 1, len(data))
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return self.answer(206, data[start:stop], headers)

    def _listing(self, query):
        server, prefix = self.server, query.get("prefix", "")
        first = max(bisect_left(server.keys, prefix), bisect_right(server.keys, query.get("start-after", "")))
        first, _, turn = query.get("continuation-token", f"{first}-0").partition("-")
        first, turn = int(first), int(turn)
        stop = first + min(int(query.get("max-keys", PAGE)), server.page) * (turn >= server.empty_pages)
        keys = [key for key in server.keys[first:stop] if key.startswith(prefix)]
        is_truncated = stop < len(server.keys) and server.keys[stop].startswith(prefix)
        bodies = {id(server.objects[key]): server.objects[key] for key in keys}
        etags = {identity: server.etag(data) for identity, data in bodies.items()}
        contents = "".join(
            f"<Contents><Key>{quote_plus(key, '/')}</Key>"
            "<LastModified>2024-01-01T00:00:00.000Z</LastModified>"
            f"<ETag>&quot;{etags[id(server.objects[key])]}&quot;</ETag><Size>{len(server.objects[key])}</Size>"
            "<StorageClass>STANDARD</StorageClass></Contents>"
            for key in (keys if server.is_ordered else reversed(keys))
        )
        token = f"<NextContinuationToken>{stop}-{turn + 1}</NextContinuationToken>" * is_truncated
        return (
            '<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
            "<EncodingType>url</EncodingType>"
            f"<IsTruncated>{str(is_truncated).lower()}</IsTruncated>{token}{contents}</ListBucketResult>"
        ).encode()
