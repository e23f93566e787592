"""A fake Hugging Face Hub, because pods in the test bed cannot reach the real one.

`python -m tests.e2e.hub` downloads the models that it serves.
"""

import asyncio
import threading
from contextlib import contextmanager
from pathlib import Path

from aiohttp import web
from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
MODELS = MODEL, MIXTURE, VISION, EMBEDDER, RERANKER
FOLDERS = {}
"""What the Hub serves, by repository. A test may add one."""
FILES = ["*.json", "*.safetensors", "merges.txt"]


def snapshot(model=MODEL, download=False):
    """The model's folder in the local cache. Its name is the commit."""
    return Path(snapshot_download(model, allow_patterns=FILES, local_files_only=not download))


def application(folders):
    def look_up(request):
        """The model's commit, and its files."""
        if not (folder := folders.get(request.match_info["model"])):
            raise web.HTTPNotFound(headers={"X-Error-Code": "RepoNotFound"})
        if request.match_info.get("revision", "main") not in ("main", folder.name):
            raise web.HTTPNotFound(headers={"X-Error-Code": "RevisionNotFound"})
        files = filter(Path.is_file, folder.rglob("*"))
        return folder.name, {str(file.relative_to(folder)): file.resolve() for file in files}

    async def info(request):
        commit, files = look_up(request)
        siblings = [
            {"rfilename": name, "size": blob.stat().st_size} for name, blob in files.items()
        ]
        return web.json_response(
            {"id": request.match_info["model"], "sha": commit, "siblings": siblings}
        )

    async def tree(request):
        _, files = look_up(request)
        entries = [
            {"type": "file", "path": name, "size": blob.stat().st_size, "oid": blob.name}
            for name, blob in files.items()
        ]
        return web.json_response(entries)

    async def resolve(request):
        commit, files = look_up(request)
        headers = {"X-Repo-Commit": commit}
        if not (blob := files.get(request.match_info["file"])):
            raise web.HTTPNotFound(headers=headers | {"X-Error-Code": "EntryNotFound"})
        # FileResponse answers HEAD and Range.
        return web.FileResponse(blob, headers=headers | {"X-Linked-Etag": blob.name})

    app = web.Application()
    model = "{model:[^/]+/[^/]+}"
    app.router.add_get(f"/api/models/{model}", info)
    app.router.add_get(f"/api/models/{model}/revision/{{revision}}", info)
    app.router.add_get(f"/api/models/{model}/tree/{{revision}}", tree)
    app.router.add_get(f"/{model}/resolve/{{revision}}/{{file:.+}}", resolve)
    return app


@contextmanager
def serving(host):
    """Serves the models from a thread, and yields the value for HF_ENDPOINT."""
    loop = asyncio.new_event_loop()
    FOLDERS.update({model: snapshot(model) for model in MODELS})
    runner = web.AppRunner(application(FOLDERS), shutdown_timeout=1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, host, 0).start())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield f"http://{host}:{runner.addresses[0][1]}"
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()


if __name__ == "__main__":
    for model in MODELS:
        print(snapshot(model, download=True))
