"""Logs the master's state changes and its load progress."""

import asyncio
import logging

from cake_planner.errors import CakeError
from cake_planner.schema.master_status import MasterStatus
from cake_runtime.master.pipeline import Pipeline

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_PROGRESS_SECONDS = 2.0


async def log_status(pipeline: Pipeline, url: str, keep_waiting: bool) -> None:
    """Runs until cancelled. Raises if the first load fails, unless `keep_waiting` is set."""
    clock = asyncio.get_running_loop().time
    state, logged, logged_at = "", "", 0.0
    next_lines: set[str] = set()
    notes: list[str] = []
    while True:
        status = pipeline.status()
        if status.state == "failed" and not (keep_waiting or status.recovering):
            raise CakeError(status.message, status.reason)
        for note in (note for note in status.notes if note not in notes):
            log.warning("%s", note[0].upper() + note[1:])
        notes, line = status.notes, _line(status, url)
        if line != logged and (status.state != state or clock() - logged_at > _PROGRESS_SECONDS):
            log.log(logging.ERROR if status.state == "failed" else logging.INFO, "%s", line)
            state, logged, logged_at = status.state, line, clock()
        if not (coming := status.next_route):
            next_lines.clear()
        elif coming.message not in next_lines and clock() - logged_at > _PROGRESS_SECONDS:
            # Each retry of a split that cannot load would repeat these lines.
            next_lines.add(coming.message)
            logged_at = clock()
            if coming.state != "failed":  # The pipeline logs that.
                log.info("Still serving, while the next split loads: %s", coming.message)
        await asyncio.sleep(_POLL_SECONDS)


def _line(status: MasterStatus, url: str) -> str:
    if status.state != "ready":
        return f"{status.state.capitalize()}: {status.message}"
    stages = ", ".join(f"{s.name} ({s.device}, layers {s.layers})" for s in status.stages)
    context = f"with a context of {status.context} tokens"
    context += " and images" * status.images
    context += f"; adapters: {', '.join(status.adapters)}" * bool(status.adapters)
    return f"Ready at {url}: {status.model} in {status.dtype} on {stages}, {context}"
