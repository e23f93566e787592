from collections import Counter
from random import Random

from tests.chaos.faults import MASTER_FAULTS, PIPELINE_FAULTS, schedule
from tests.chaos.storm import Storm

KINDS = PIPELINE_FAULTS | MASTER_FAULTS


async def test_a_short_run_with_every_kind_of_fault_loses_no_token(tmp_path):
    async with Storm(tmp_path, seed=1) as storm:
        await storm.run_faults(18)
    assert storm.faults.keys() == KINDS.keys()


def test_a_full_run_has_the_listed_number_of_each_fault():
    assert Counter(schedule(1000, Random(0))) == KINDS
