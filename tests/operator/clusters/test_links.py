from datetime import UTC, datetime

import pytest

from cake_operator.clusters import links
from cake_operator.clusters.observed import Observed
from cake_planner.schema.master_status import MasterStatus, WorkerStatus
from cake_planner.schema.status import ClusterStatus, LinkStatus, StageStatus
from tests.operator.samples import node, stored


def revised(known, seconds, nodes="ab"):
    status = ClusterStatus(
        stages=[StageStatus("w", node="a")], links=[LinkStatus(*k) for k in known.items()]
    )
    answer = MasterStatus(
        state="ready", stages=[WorkerStatus(name="w", host="", link_seconds=seconds)]
    )
    now = datetime(2030, 1, 1, tzinfo=UTC)
    observed = Observed([*map(node, nodes)], {}, [], [], None, False, now, answers={0: answer})
    return {
        link.node: link.delay_milliseconds for link in links.revise(stored(status=status), observed)
    }


@pytest.mark.parametrize(
    ("known", "seconds"),
    [(0, 0.0004), (0, 0.0019), (1, 0.0009), (10, 0.006), (10, 0.02), (10, 0), (10, 1e300)],
)
def test_jitter_and_missing_measurements_change_nothing(known, seconds):
    assert revised({"a": known}, seconds) == {"a": known}


def test_a_clear_change_is_taken_and_an_idle_node_is_remembered_until_it_goes():
    assert revised({"a": 10, "b": 30}, 0.0003) == {"a": 0, "b": 30}
    assert revised({"a": 0, "b": 30}, 0.005, nodes="a") == {"a": 5}
