"""The scheduler with images and adapters, before a fake model that sees both."""

import random
from dataclasses import replace

import pytest

from cake_runtime.batch import ImageSpan, StepResult
from cake_runtime.master.image_spans import BATCH_IMAGE_BYTES
from cake_runtime.master.limits import BatchLimits
from cake_runtime.master.scheduler import Request, Scheduler
from tests.runtime.fakes import PagedHistory, Receiver, expected_reply
from tests.runtime.master.simulation import Cluster, simulate

IMAGE = 3
DATA = [bytes(size) for size in (1, BATCH_IMAGE_BYTES // 3, BATCH_IMAGE_BYTES + 1)]


def request_of(*parts, count=4, adapter=0, **span):
    """A part is a number of text tokens, or an image's number and length."""
    tokens, images = [], []
    for part in parts:
        if isinstance(part, int):
            tokens += [ord("a")] * part
        else:
            start, digest = len(tokens), bytes(part[:1])
            images.append(ImageSpan(start, start + part[1], digest, DATA[part[0] % 3], **span))
            tokens += [IMAGE] * part[1]
    return Request(tokens, len(tokens) + count, images=images, adapter=adapter)


def as_seen(tokens, start, images, adapter):
    """What the KV cache holds depends on the adapter, and on each image."""
    seen = list(tokens)
    for image in images:
        for position in range(max(image.start, start), min(image.end, start + len(tokens))):
            seen[position - start] = 1000 + image.digest[0]
    if start == 0:
        seen[0] += 10_000 * adapter
    return seen


def check(batch):
    sizes = [len(image.data) for chunk in batch.chunks for image in chunk.images]
    assert batch.rows <= 512 and (len(sizes) == 1 or sum(sizes) <= BATCH_IMAGE_BYTES)
    for chunk, (request, _) in zip(batch.chunks, batch.owners, strict=True):
        for image in chunk.images:
            assert chunk.start < image.end and image.start < chunk.end
            assert not image.bidirectional or chunk.start <= image.start < image.end <= chunk.end
        earlier = (image for image in request.images if image.end <= chunk.start)
        assert chunk.rope_shift == sum(image.rope_shift for image in earlier)


def receiver(blocks, window=0):
    history = PagedHistory(blocks, window)

    def compute(chunks):
        seen = [replace(c, tokens=as_seen(c.tokens, c.start, c.images, c.adapter)) for c in chunks]
        return StepResult(history.run(seen))

    return Receiver(compute)


def step(scheduler, stages):
    while batch := scheduler.next_batch():
        check(batch)
    chunks = scheduler.in_flight[0].chunks
    light = [replace(c, images=[i.with_data({}) for i in c.images]) for c in chunks]
    scheduler.update(stages.run(light))


@pytest.mark.parametrize("seed", range(60))
def test_every_reply_is_right_through_shortages_cache_hits_and_failovers(seed):
    chance = random.Random(seed)
    blocks, window, depth = chance.choice([70, 400]), chance.choice([0, 40]), chance.randint(1, 3)
    window_blocks = window and chance.choice([26, 70])
    limits = BatchLimits(async_scheduling=depth == 1, window=window, window_blocks=window_blocks)
    span = chance.choice([{"bidirectional": True}, {"bidirectional": True}, {"columns": 4}])
    sizes, texts = chance.choices([4, 20, 64, 280], k=3), chance.choices([0, 1, 9, 40], k=3)
    pending, wanted = [], {}
    for _ in range(14):
        pairs = zip(sizes, texts, strict=True)
        parts = [part for size, text in pairs for part in ((chance.randrange(3), size), text)]
        own = {"count": chance.randint(1, 25), "adapter": chance.choice([0, 0, 1, 2])}
        request = request_of(20, *parts[: chance.choice([0, 2, 4, 6])], 3, **own, **span)
        prompt = as_seen(request.tokens, 0, request.images, request.adapter)
        wanted[request] = request.tokens + expected_reply(prompt, own["count"])
        pending.append(request)
    scheduler, stages = Scheduler(), receiver(400, window)
    scheduler.reset(blocks, depth, limits)
    while pending or scheduler.waiting or scheduler.running:
        while pending and (chance.random() < 0.3 or not (scheduler.waiting or scheduler.running)):
            scheduler.add(pending.pop())
        if chance.random() < 0.01:
            scheduler.reset(blocks, depth, limits)
            stages = receiver(400, window)
        step(scheduler, stages)
    assert {request: request.tokens for request in wanted} == wanted
    assert scheduler.pool.free == blocks


def started(**options):
    scheduler = Scheduler(**options)
    scheduler.reset(4000, 1)
    return scheduler, receiver(4000)


@pytest.mark.parametrize(
    ("second", "cached"),
    [
        (request_of(40, (0, 64), 2, bidirectional=True), 32),
        (request_of(40, (0, 64), 20, bidirectional=True), 112),
        (request_of(40, (0, 64), 2), 96),
        (request_of(40, (3, 64), 20), 32),
        (request_of(40, (0, 64), 20, adapter=1), 0),
    ],
)
def test_what_the_prefix_cache_shares(second, cached):
    scheduler, stages = started()
    for request in request_of(40, (0, 64), 20), second:
        scheduler.add(request)
        while not request.finish:
            step(scheduler, stages)
    assert second.cached_tokens == cached


def test_decoding_requests_make_room_for_a_bidirectional_image():
    scheduler, stages = started(speculation=False)
    for _ in range(255):
        scheduler.add(request_of(1, count=50))
    scheduler.add(request := request_of(300, (0, 280), 5, bidirectional=True))
    for _ in range(8):
        step(scheduler, stages)
    assert request.finish


def test_an_image_that_fails_its_batch_ends_only_its_own_request():
    scheduler, stages = started()
    good, bad = request_of(30), request_of(5, (0, 9), 5)
    scheduler.add(good)
    scheduler.add(bad)
    scheduler.next_batch()
    assert scheduler.update(StepResult(error="bad image", at_fault=1)) == [bad]
    while not good.finish:
        step(scheduler, stages)
    assert good.tokens[30:] == expected_reply(good.tokens[:30], 4)


def test_images_wait_for_a_route_and_fail_on_one_without_a_tower():
    async def run():
        cluster = Cluster()
        cluster.engine.pause()
        with cluster.engine.generate(request := request_of(5, (0, 9), 5)):
            assert not request.finish
            cluster.fail_over()
            assert "no vision tower" in request.error

    simulate(run())


def test_a_draft_model_follows_a_request_without_its_images_and_adapter(monkeypatch):
    limits = Cluster._limits
    monkeypatch.setattr(Cluster, "_limits", lambda *given: replace(limits(*given), images=True))

    async def run():
        cluster = Cluster(stages=2)
        cluster.load_draft(0.001)
        for image, adapter in (0, 0), (3, 0), (3, 1):
            given = request_of(20, (image, 64), 20, columns=8)
            await cluster.reply(given.tokens, 40, images=given.images, adapter=adapter)
        return (
            [c for frame in s.sent for c in frame.chunks] for s in (cluster.stages, cluster.draft)
        )

    served, drafted = simulate(run())
    guessed = [chunk for chunk in served if chunk.speculative or chunk.samples > 1]
    assert {(chunk.rope_shift, chunk.adapter) for chunk in guessed} == {(-56, 0), (-56, 1)}
    assert drafted and not any(c.images or c.rope_shift or c.adapter for c in drafted)
