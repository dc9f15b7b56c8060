"""Serves /v1/embeddings and /v1/rerank on loopback for measurements, and prints its URL.

A request names its model as Hugging Face does. Each result is kept in the SQLite file that the argument names, so a
second measurement computes only what has changed.
"""

import functools
import json
import signal
import sqlite3
import sys
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import numpy as np

from bert import Bert, Floats

load = functools.cache(Bert)


class Models:
    def __init__(self, cache: str) -> None:
        self.db = sqlite3.connect(cache, timeout=60, isolation_level=None)
        self.db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF;"
            "CREATE TABLE IF NOT EXISTS results (input TEXT PRIMARY KEY, output BLOB)"
        )

    def run(self, method: Callable[..., Floats], model: str, *texts: str) -> Any:
        key = json.dumps([model, *texts])
        row = self.db.execute("SELECT output FROM results WHERE input = ?", [key]).fetchone()
        if row is None:
            row = [method(load(model), *texts).tobytes()]
            self.db.execute("INSERT OR IGNORE INTO results VALUES (?, ?)", [key, *row])
        return np.frombuffer(row[0], np.float32).tolist()

    def embeddings(self, request: Any) -> object:
        vectors = [self.run(Bert.embed, request["model"], text) for text in request["input"]]
        return {"data": [{"index": i, "embedding": vector} for i, vector in enumerate(vectors)]}

    def rerank(self, request: Any) -> object:
        scores = [self.run(Bert.score, request["model"], request["query"], text)[0] for text in request["documents"]]
        return {"results": [{"index": i, "relevance_score": score} for i, score in enumerate(scores)]}


def serve(models: Models) -> None:
    routes = {"/v1/embeddings": models.embeddings, "/v1/rerank": models.rerank}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path not in routes:
                self.send_error(HTTPStatus.NOT_FOUND)
                return
            body = json.dumps(routes[self.path](request)).encode()
            try:
                self.send_response_only(HTTPStatus.OK)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(body)
            except ConnectionError:
                pass  # the search has stopped waiting, and finds the result cached when it is repeated

    server = HTTPServer(("127.0.0.1", 0), Handler)
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # each result is stored already, so no traceback is called for
    serve(Models(sys.argv[1]))
