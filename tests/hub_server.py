"""A local server that speaks as much of the hub's protocol as the tests need."""

import base64
import hashlib
import http.server
import json
import threading
from contextlib import contextmanager
from urllib.parse import unquote, urlparse


class Hub(http.server.ThreadingHTTPServer):
    """`repos` maps a name to its commits, oldest first; each is a dict of files."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos, self.private, self.downloads = {}, {}, []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def files_of(self, repo, revision):
        commits = self.repos[repo]
        number = len(commits) if revision == "main" else int(revision)
        return f"{number:040d}", commits[number - 1]


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    def do_GET(self):
        parts = unquote(urlparse(self.path).path).strip("/").split("/")
        is_api = parts[0] == "api"
        parts = parts[2:] if is_api else parts[parts[0] == "datasets" :]
        repo, (verb, revision, *rest) = "/".join(parts[:2]), parts[2:] if len(parts) > 3 else ["revision", "main"]
        if repo not in self.server.repos:
            return self.answer({}, 404, X_Error_Code="RepoNotFound")
        sha, files = self.server.files_of(repo, revision)
        path = "/".join(rest)
        if verb == "revision":
            siblings = [{"rfilename": name} for name in files]
            return self.answer({"id": repo, "sha": sha, "siblings": siblings, "private": self.server.private.get(repo)})
        if verb == "tree":
            return self.answer(self.entries(files, [name for name in files if name.startswith(path)]))
        if path not in files:
            return self.answer({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        self.server.downloads += [path] * (self.command == "GET")
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        content = files[path][int(first) : int(last) + 1 if last else None]
        tag = hashlib.sha1(files[path]).hexdigest()
        self.answer(content, 206 if "Range" in self.headers else 200, X_Repo_Commit=sha, ETag=f'"{tag}"')

    do_HEAD = do_GET

    def entries(self, files, names):
        tags = {name: hashlib.sha1(files[name]).hexdigest() for name in names}
        return [{"type": "file", "path": name, "size": len(files[name]), "oid": tags[name]} for name in names]

    def do_POST(self):
        body, parts = self.rfile.read(int(self.headers["Content-Length"])), urlparse(self.path).path.split("/")
        repo = "/".join(parts[3:5])
        if parts[-1] == "create":
            asked = json.loads(body)
            repo = f"{asked['organization']}/{asked['name']}"
            self.server.repos.setdefault(repo, [{}])
            self.server.private.setdefault(repo, asked.get("private") or asked.get("visibility") == "private")
            self.answer({"url": f"{self.server.url}/{repo}"})
        elif "preupload" in parts:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer({"files": [{"path": file["path"]} | modes for file in json.loads(body)["files"]]})
        elif "commit" in parts:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.repos[repo].append({file["path"]: base64.b64decode(file["content"]) for file in files})
            self.answer({"commitUrl": f"{self.server.url}/{repo}/commit/1", "commitOid": "1"})
        elif "paths-info" in parts:
            files = self.server.files_of(repo, parts[-1])[1]
            self.answer(self.entries(files, [name for name in files if name in unquote(body.decode())]))
        else:
            self.answer({})


@contextmanager
def local_hub():
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()
