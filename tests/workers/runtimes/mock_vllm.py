"""Takes `vllm serve`'s place. Each answer is a report of how it was started and what it was asked."""

import argparse
import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.util import find_spec
from pathlib import Path


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, body):
        if self.path != "/health" and self.headers["Authorization"] != f"Bearer {os.environ['VLLM_API_KEY']}":
            status = 401
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_GET(self):
        self.reply(200, {"data": [{"id": "served-name"}]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        content = request["messages"][0]["content"]
        if content == "crash":
            print("RuntimeError: an illegal memory access", flush=True)
            os._exit(1)
        if content == "refuse":
            self.reply(400, {"error": {"message": "not a multimodal model"}})
            return
        report = {"request": request, "arguments": sys.argv, "environment": dict(os.environ)}
        report["has_plugin"] = find_spec("tiny_plugin") is not None
        choice = {"message": {"content": json.dumps(report)}, "finish_reason": "stop"}
        self.reply(200, {"choices": [choice], "usage": {"completion_tokens": 5}})


if __name__ == "__main__":
    engine = subprocess.Popen(["sleep", "60"])
    folder = Path(sys.argv[sys.argv.index("serve") + 1])
    (folder / "pids").write_text(f"{os.getpid()} {engine.pid}")
    parser = argparse.ArgumentParser()
    parser.add_argument("--max-num-seqs", type=int, default=1024)  # As on an H100.
    sequences, blocks = parser.parse_known_args()[0].max_num_seqs, folder / "mamba-blocks"
    if blocks.exists() and sequences > int(blocks.read_text()):
        sys.exit(f"ValueError: max_num_seqs ({sequences}) exceeds available Mamba cache blocks")
    if "--too-large" in sys.argv:
        print("(EngineCore pid=7) ERROR 01-01 00:00:00 [core.py:9] ValueError: No room for the cache")
        print("shutting down\n" * 50)
        sys.exit("RuntimeError: Engine core initialization failed")
    print("INFO Model loading took 1.50 GiB memory and 2 seconds")
    HTTPServer((sys.argv[-3], int(sys.argv[-1])), Handler).serve_forever()
