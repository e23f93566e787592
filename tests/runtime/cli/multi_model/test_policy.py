from dataclasses import replace

from cake_runtime.cli.multi_model.policy import TIME_SLICE_SECONDS, Decision, ModelState, decide

SIZES = {"a": 4, "b": 4, "c": 4, "tiny": 1, "large": 9}
NOW = 1000.0


def fit(name, others):
    return (SIZES[name],) if SIZES[name] + sum(size for (size,) in others) <= 10 else None


def loaded(name, phase="ready", **state):
    return ModelState(name, phase, (SIZES[name],), **state)


def wanted(name, since=NOW, **state):
    return ModelState(name, waiting=1, waiting_since=since, **state)


def decision(*models, **settings):
    return decide(models, fit, NOW, **settings)


def test_a_model_is_loaded_only_for_a_request_or_ahead():
    assert decision(ModelState("a")) == Decision()
    assert decision(loaded("a"), wanted("b")) == Decision(load={"b": (4,)})
    assert decision(ModelState("a", preload=True)) == Decision(load={"a": (4,)})
    assert decision(ModelState("a", preload=True), loaded("large")) == Decision()
    assert decision(wanted("a", retry_at=NOW + 1)) == Decision()


def test_the_least_recently_used_goes_and_no_other():
    tiny, a, b = loaded("tiny", used_at=1), loaded("a", used_at=3), loaded("b", used_at=2)
    assert decision(tiny, a, b, wanted("c")) == Decision(unload=["b"], needed_by="c")
    assert decision(tiny, a, b, wanted("large")).unload == ["a", "b"]
    assert decision(tiny, a, replace(b, running=1), wanted("c")).unload == ["a"]


def test_memory_is_neither_used_nor_freed_again_while_a_model_stops():
    made = decision(loaded("a"), loaded("b", "stopping"), wanted("c"))
    assert not (made.load or made.unload or made.drain)


def test_a_busy_model_is_drained_after_its_time_slice_and_unloaded_only_then():
    busy, overdue = loaded("large", running=1), wanted("a", NOW - TIME_SLICE_SECONDS)
    assert decision(busy, wanted("a", NOW - 1)) == Decision()
    assert decision(replace(busy, started_at=NOW - 2, ready_at=NOW - 1), overdue) == Decision()
    assert decision(busy, overdue) == Decision(drain=["large"], needed_by="a")
    assert decision(replace(busy, running=0, waiting=5), overdue).unload == ["large"]


def test_a_slow_load_earns_a_longer_time_slice():
    busy = loaded("large", running=1, started_at=0, ready_at=100)
    assert decision(busy, wanted("a", NOW - 99)) == Decision()
    assert decision(busy, wanted("a", NOW - 100)).drain == ["large"]


def test_a_load_is_given_up_only_if_nobody_waits_for_it():
    assert decision(loaded("large", "loading"), wanted("a")).unload == ["large"]
    assert decision(loaded("large", "loading", waiting=1), wanted("a", 0)) == Decision()


def test_the_longest_wait_goes_first_but_after_replies_that_lost_their_master():
    assert decision(loaded("a", running=1), wanted("large", NOW - 1), wanted("b")) == Decision()
    assert [*decision(wanted("large", 0), wanted("b", resuming=1)).load] == ["b"]


def test_a_model_waits_for_a_load_that_changes_its_own_place():
    def on_a_free_gpu(_, others):
        return (0, 4) if others else (4, 0)

    first = ModelState("a", "loading", (4, 0), waiting=1)
    assert decide([first, wanted("b")], on_a_free_gpu, NOW) == Decision()
    ready = replace(first, phase="ready")
    assert decide([ready, wanted("b")], on_a_free_gpu, NOW).load == {"b": (0, 4)}


def test_idle_time_counts_from_the_last_request_or_from_the_load():
    for state, unloaded in [
        (loaded("a", used_at=NOW - 5), ["a"]),
        (loaded("a", used_at=NOW - 4), []),
        (loaded("a", ready_at=NOW - 4), []),
        (loaded("a", running=1), []),
        (loaded("a", "loading"), []),
    ]:
        assert decision(state, idle_seconds=5).unload == unloaded
