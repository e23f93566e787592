"""docs/guides/troubleshooting.md names the reasons that the code can give, and no others."""

import ast
import re

from cake_operator.clusters import corrections
from cake_operator.health.pod_diagnostics import TELLING_EVENTS
from cake_operator.health.readiness import PROGRESS
from cake_operator.health.status import phase_of
from cake_planner.model.hub import UNREACHABLE
from cake_planner.schema.status import MemoryCorrection
from tests.operator.tools import ROOT

NEVER_IN_A_STATUS = {"GenerationFailed", "NotReady", "QueueFull", "NoGPU", "InvalidArgument"}
"""These reasons answer a request, or end a process, whose pod then reports `Crashed`."""
NEVER_IN_A_STATUS |= {"MasterLost", "MasterSilent"}
"""These need a master that serves the weights, whereas the operator's workers read their own."""
PLACE_OF_THE_REASON = {"CakeError": 1, "NoFit": 1, "WorkerFailure": 0}
OF_JOBS = [*ROOT.glob("operator/*/jobs/*.py"), ROOT / "planner/cake_planner/placement/jobs.py"]


def reasons_in(source, places=PLACE_OF_THE_REASON):
    for call in ast.walk(ast.parse(source.read_text())):
        if isinstance(call, ast.Call):
            place = places.get(getattr(call.func, "id", None), len(call.args))
            if isinstance(reason := [*call.args, None, None][place], ast.Constant):
                yield reason.value


def documented(page="guides/troubleshooting"):
    text = (ROOT / f"docs/{page}.md").read_text()
    rows = re.findall(r"^\| (`.*?) \| (.*?) \|", text, re.MULTILINE)
    return {reason: cell for names, cell in rows for reason in re.findall(r"\w+", names)}


def test_each_reason_has_a_row_with_its_phase():
    sources = (
        s for part in ("operator", "planner", "runtime") for s in (ROOT / part).rglob("*.py")
    )
    sources = (s for s in sources if "plugin" not in s.parts and s not in OF_JOBS)
    raised = {reason for source in sources for reason in reasons_in(source)} - NEVER_IN_A_STATUS
    reasons = {*raised, *PROGRESS, *TELLING_EVENTS.values(), "Invalid", "BadFrame", UNREACHABLE}
    warnings = corrections.warnings([MemoryCorrection("a", usable_bytes=1, card_bytes=1)])
    rows = documented()
    assert rows.keys() == reasons | warnings.keys()
    assert {reason: rows[reason] for reason in reasons} == {r: phase_of(r) for r in reasons}


def test_each_reason_of_a_job_has_a_row():
    sources = [*OF_JOBS, ROOT / "operator/cake_operator/health/pod_diagnostics.py"]
    places = {"CakeError": 1, "JobProgress": 1}
    raised = {reason for source in sources for reason in reasons_in(source, places)}
    assert raised | set(TELLING_EVENTS.values()) <= documented("reference/cakejob").keys()
