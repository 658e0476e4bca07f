"""As much of the Hub's HTTP interface as huggingface_hub needs to push and fetch a model, on 127.0.0.1.

It follows that client's source, not the real server. Weights go by Git LFS; Xet is not spoken.
"""

import base64
import hashlib
import json
import os
import re
import sys
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OWNER, TOKEN = "me", "hf_made_up"
NAME = r"([\w.-]+/[\w.-]+?)"


def point_at(endpoint, home):
    """For a new process. huggingface_hub reads these once, as it is imported."""
    assert "huggingface_hub" not in sys.modules
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
        del os.environ[name]
    switches = ("XET", "TELEMETRY", "PROGRESS_BARS", "UPDATE_CHECK")
    os.environ.update({f"HF_HUB_DISABLE_{name}": "1" for name in switches})
    os.environ.update(HF_ENDPOINT=endpoint, HF_HOME=home, HF_TOKEN=TOKEN, no_proxy="127.0.0.1")


@dataclass
class Repo:
    files: dict = field(default_factory=dict)
    private: bool = True

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.failures = {}, {}, {}

    def hold(self, name, folder):
        self.repos[name] = Repo({path.name: path.read_bytes() for path in folder.iterdir()})
        return f"hf-hub:{name}"


class Handler(BaseHTTPRequestHandler):
    def route(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.is_owner = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        path = self.path.partition("?")[0]
        if path == "/api/repos/create":
            return self.create(json.loads(self.body))
        if path == "/api/validate-yaml":
            return self.answer({})
        if path.startswith("/blobs/"):
            self.server.blobs[hashlib.sha256(self.body).hexdigest()] = self.body
            return self.answer({})
        for pattern, action in {
            rf"/api/models/{NAME}/preupload/main": self.preupload,
            rf"/api/models/{NAME}/commit/main": self.commit,
            rf"/api/models/{NAME}/tree/.*": self.tree,
            rf"/api/models/{NAME}(?:/revision/\w+)?": self.info,
            rf"/{NAME}\.git/info/lfs/objects/batch": self.batch,
            rf"/{NAME}/resolve/(\w+)/(.+)": self.resolve,
        }.items():
            if found := re.fullmatch(pattern, path):
                self.name, *rest = found.groups()
                repo = self.server.repos.get(self.name)
                if not repo or (repo.private and not self.is_owner):
                    return self.answer({}, 404, {"X-Error-Code": "RepoNotFound"})
                return action(repo, *rest)
        return self.answer({}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = route

    def create(self, asked):
        if not self.is_owner or asked["organization"] != OWNER:
            return self.answer({"error": "You may not create a model there"}, 403)
        name = f"{OWNER}/{asked['name']}"
        status = 409 if name in self.server.repos else 200
        private = asked.get("private") or asked.get("visibility") == "private"  # by the client's version
        self.server.repos.setdefault(name, Repo(private=private))
        return self.answer({"url": f"{self.server.endpoint}/{name}"}, status)

    def info(self, repo):
        files = [{"rfilename": name} for name in repo.files]
        self.answer({"id": self.name, "sha": repo.commit, "private": repo.private, "siblings": files})

    def tree(self, repo):
        self.answer([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in repo.files])

    def preupload(self, repo):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
        self.answer(
            {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
        )

    def batch(self, repo):
        upload = {"actions": {"upload": {"href": f"{self.server.endpoint}/blobs/new"}}}
        self.answer({"objects": [blob | upload for blob in json.loads(self.body)["objects"]]})

    def commit(self, repo):
        header, *files = (json.loads(line)["value"] for line in self.body.splitlines())
        if header["parentCommit"] != repo.commit:
            return self.answer({"error": "A commit has happened since"}, 412)
        for file in files:
            is_large = "oid" in file
            content = self.server.blobs[file["oid"]] if is_large else base64.b64decode(file["content"])
            repo.files[file["path"]] = content
        url = f"{self.server.endpoint}/{self.name}/commit/{repo.commit}"
        return self.answer({"commitUrl": url, "commitOid": repo.commit})

    def resolve(self, repo, revision, filename):
        headers = {"X-Repo-Commit": repo.commit}
        if revision not in ("main", repo.commit):
            return self.answer({}, 404, {"X-Error-Code": "RevisionNotFound"})
        if status := self.server.failures.get((self.name, filename)):
            return self.answer({}, status)
        if (content := repo.files.get(filename)) is None:
            return self.answer({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        return self.answer(content, 200, headers | {"ETag": f'"{hashlib.sha256(content).hexdigest()}"'})

    def answer(self, content, status=200, headers=()):
        if not isinstance(content, bytes):
            content, headers = (
                json.dumps(content).encode(),
                {"Content-Type": "application/json", **dict(headers)},
            )
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass
