"""A real `ringattn serve` and the official client, for the service's benchmark and its tests."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import openai
from prometheus_client.parser import text_string_to_metric_families


class Server:
    def __init__(self, *flags, launcher=(), key=None, **popen):
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        command = [sys.executable, *launcher, "-m", "ringattn", "serve", "--port=0", *map(str, flags)]
        self.process = subprocess.Popen(command, stdout=self._log, stderr=self._log, **popen)
        self.key = key or "none"

    def __enter__(self):
        while not (found := re.search(r"Listening on (\S+)\n", self.log)):
            assert self.process.poll() is None, self.log
            time.sleep(0.05)
        self.url = found[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, max_retries=0)
        self.model = self.client.models.list().data[0].id
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(40)
        finally:
            self.process.kill()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def call(self, path, body=None, **headers):
        """The status and the reply's bytes, for what the client would not send."""
        with closing(HTTPConnection(urlsplit(self.url).netloc, timeout=120)) as connection:
            headers = {"Content-Type": "application/json"} | headers
            connection.request("GET" if body is None else "POST", path, body, headers)
            reply = connection.getresponse()
            return reply.status, reply.read()

    def complete(self, prompt, extra=None, **options):
        options = {"temperature": 0, "extra_body": {"ignore_eos": True} | (extra or {})} | options
        return self.client.completions.create(model=self.model, prompt=prompt, **options)

    def add_document(self, text, **fields):
        document = self.client.post("/documents", body={"text": text, **fields}, cast_to=object)
        while document["status"] == "prefilling":
            time.sleep(0.05)
            document = self.client.get(f"/documents/{document['id']}", cast_to=object)
        return document

    def metric(self, name):
        """The sum over its labels."""
        with urlopen(
            Request(f"{self.url}/metrics", headers={"Authorization": f"Bearer {self.key}"})
        ) as reply:
            families = text_string_to_metric_families(reply.read().decode())
            return sum(s.value for family in families for s in family.samples if s.name.endswith(name))
