"""Weight transfer to a worker without a model, from a minimal master that only serves weights."""

import asyncio
import logging
import os
import shutil
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from msgspec.structs import replace as altered

from cake_planner.layers import LayerRange
from cake_planner.model import weight_cache
from cake_planner.model.checkpoint import MAX_INDEX_BYTES, MAX_TENSORS, TensorInfo
from cake_planner.model.hub import read_model
from cake_planner.model.memory import Workload, workload
from cake_planner.model.shape import EMBEDDING, model_shape
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.link.connection import MASTER_PATH, MAX_FRAME_BYTES, dial
from cake_runtime.link.messages import (
    PIECE_WINDOW,
    Assignment,
    BadFrame,
    Hop,
    Loaded,
    LoadProgress,
    RangeAck,
    RangeData,
    RangeRequest,
    WorkerFailure,
    encode,
)
from cake_runtime.master import weight_server as weight_server_module
from cake_runtime.master.weight_server import WeightServer
from cake_runtime.weights.master_origin import cached_as, checkpoint_of
from cake_runtime.worker.runner import ModelRunner
from tests.planner.hub import REPO
from tests.runtime.rig import OwnDevice, until
from tests.runtime.test_equality import reference
from tests.runtime.tiny_vision import save_vision_model

PIECE = 4096
ASSIGN = Assignment((1, 1), [Hop(LayerRange(2, 3), "")], Workload(64, 1, "float32"), 8, True)
PARTS = ("model.layers.2.", "model.layers.3.", "model.norm.", "lm_head.")


def weight_server_of(model):
    return WeightServer(str(model), read_model(str(model)))


class FakeMaster:
    def __init__(self, link, session):
        self.link, self.session, self.progress_messages = link, session, []

    async def outcome(self, should_handle=lambda message: True):
        async with asyncio.timeout(20):
            while not isinstance(message := await self.link.receive(), Loaded | WorkerFailure):
                if isinstance(message, LoadProgress):
                    self.progress_messages.append(message.message)
                elif should_handle(message):
                    self.session.handle(message)
        return message

    async def assign(self, **options):
        self.session.offer()
        self.link.send(ASSIGN)
        return await self.outcome(**options)

    def alter_pieces(self, change):
        send = self.link.send
        self.link.send = lambda sent: send(change(sent) if isinstance(sent, RangeData) else sent)


class Transfer:
    def __init__(self, rig, model, folder):
        self.rig, self.model, self.folder = rig, model, folder
        self.needed = sum(t.nbytes for n, t in model.state_dict().items() if n.startswith(PARTS))

    async def start(self):
        if self.rig.runners:
            await self.rig.stop_worker("w")
        self.runner = ModelRunner(None, None, "cpu")
        await self.rig.start_worker("w", self.runner, key=None)

    @asynccontextmanager
    async def master(self, weight_server=None):
        weight_server = weight_server or weight_server_of(self.folder)
        async with (
            dial(self.rig.hosts["w"], MASTER_PATH, None) as link,
            weight_server.session(link, "w") as session,
        ):
            assert (await link.receive()).shape is None
            yield FakeMaster(link, session)

    async def load(self, model=None):
        """Loads the model, and returns the number of bytes that the master sent."""
        async with self.master(model and weight_server_of(model)) as master:
            assert isinstance(await master.assign(), Loaded)
        return master.session.sent_bytes

    def holds(self, model):
        read = self.runner._model.weights.read
        tensors = model.state_dict().items()
        return all(torch.equal(read(n), t) for n, t in tensors if n.startswith(PARTS))


@pytest.fixture
async def transfer(rig, hub, sharded, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_server_module, "PIECE_BYTES", PIECE)
    monkeypatch.setattr("cake_runtime.model.stage.gc.collect", lambda: 0)
    transfer = Transfer(rig, sharded[0], Path(shutil.copytree(sharded[1], tmp_path / "tiny model")))
    await transfer.start()
    return transfer


async def test_a_slow_check_of_a_large_offer_keeps_the_link(transfer, monkeypatch):
    monkeypatch.setattr("cake_runtime.link.connection.HEARTBEAT_SECONDS", 0.5)
    accept, loop = transfer.runner.accept, asyncio.get_running_loop()

    def slowly(*offer):
        asyncio.run_coroutine_threadsafe(asyncio.sleep(1.5), loop).result(10)
        accept(*offer)

    monkeypatch.setattr(transfer.runner, "accept", slowly)
    assert await transfer.load() == transfer.needed


def test_the_largest_tensor_table_fits_in_a_frame(sharded):
    offer = weight_server_of(sharded[1]).offer
    tensor = TensorInfo("f" * 40, "F8_E4M3", (1 << 16, 1 << 16), 1 << 40, 1 << 41)
    # An entry of the index has a name and a file, with four quotes, a colon and a comma.
    name = "n" * (MAX_INDEX_BYTES // MAX_TENSORS - len(tensor.file) - 6)
    sizes = [len(encode(altered(offer, tensors=table))) for table in ({}, {name: tensor})]
    assert sizes[0] + (sizes[1] - sizes[0]) * MAX_TENSORS < MAX_FRAME_BYTES


async def test_the_vision_tower_is_sent_only_to_a_first_stage_that_takes_images(transfer, tmp_path):
    tower = save_vision_model("qwen3_5", tmp_path / "vision").model.visual
    sent = []
    for images in False, True:
        load = replace(ASSIGN.workload, images=images)
        async with transfer.master(weight_server_of(tmp_path / "vision")) as master:
            master.session.offer()
            master.link.send(altered(ASSIGN, hops=[Hop(LayerRange(0, 0), "")], workload=load))
            assert isinstance(await master.outcome(), Loaded)
        sent.append(master.session.sent_bytes)
    assert sent[1] == sum(tensor.nbytes for tensor in tower.state_dict().values())


async def test_only_the_workers_own_tensors_are_sent_and_only_once(transfer, caplog):
    caplog.set_level(logging.INFO)
    assert await transfer.load() == transfer.needed
    assert transfer.holds(transfer.model)
    assert f"Sent {transfer.needed / 2**20:.1f} MiB of weights to w" in caplog.text

    async with transfer.master() as master:
        assert isinstance(await master.assign(), Loaded)
    assert (master.progress_messages, master.session.sent_bytes) == ([], 0)

    await transfer.start()
    assert await transfer.load() == 0
    assert transfer.holds(transfer.model)


async def test_a_fine_tune_with_the_same_sizes_and_times_is_not_served_stale(transfer):
    await transfer.load()
    norm = read_model(str(transfer.folder)).tensors["model.norm.weight"]
    path, old_stage = transfer.folder / norm.file, transfer.runner._stage
    before, stale = path.stat(), weight_server_of(transfer.folder)
    with path.open("r+b") as file:
        file.seek(norm.start)
        file.write(bytes(4))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    assert await transfer.load() == transfer.needed
    assert transfer.runner._model.weights.read("model.norm.weight")[0] == 0
    assert not old_stage._parts

    shutil.rmtree(weight_cache.root())
    async with transfer.master(stale) as master:
        assert "has changed since the master started" in (await master.assign()).message


async def test_a_lost_link_resumes_where_it_stopped(transfer):
    def stored():
        return sum(
            max(f.stat().st_size - 16, 0) for f in weight_cache.root().glob("*/*/tensors/*-*")
        )

    async with transfer.master() as master:
        unacknowledged = asyncio.create_task(
            master.assign(should_handle=lambda m: not isinstance(m, RangeAck))
        )
        await until(
            lambda: master.progress_messages and "downloading" in master.progress_messages[-1]
        )
        seen = len(master.progress_messages)
        await until(lambda: len(master.progress_messages) > seen + 20 and master.session.sent_bytes)
        unacknowledged.cancel()
        assert master.session.sent_bytes <= 8 * PIECE_WINDOW * PIECE
        await until(lambda: stored() == master.session.sent_bytes)
    assert await transfer.load() == transfer.needed - master.session.sent_bytes
    assert transfer.holds(transfer.model)


async def test_a_damaged_piece_is_fetched_again(transfer, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    damage = iter([False, False, True])
    async with transfer.master() as master:
        master.alter_pieces(lambda p: altered(p, data=p.data[::-1]) if next(damage, 0) else p)
        assert isinstance(await master.assign(), Loaded)
    assert master.session.sent_bytes > transfer.needed
    assert transfer.holds(transfer.model)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"checksum": 1}, "TransferInterrupted"),
        ({"start": 0}, "TransferInterrupted"),
        ({"data": b""}, "BadFrame"),
    ],
)
async def test_persistently_bad_pieces_fail_with_an_error_that_names_the_master(
    transfer, change, reason
):
    async with transfer.master() as master:
        master.alter_pieces(lambda piece: altered(piece, **change))
        failure = await master.assign()
    assert failure.reason == reason
    assert "master" in failure.message


async def test_a_hub_model_is_streamed_through_broken_connections(transfer, hub):
    weight_server = weight_server_of(REPO)
    hub.file_error = 403, {}
    async with transfer.master(weight_server) as master:
        assert (await master.assign()).message.startswith("the master cannot send the weights")
    hub.file_error, hub.cut_after = None, 20 * PIECE
    assert await transfer.load(REPO) == transfer.needed
    assert transfer.holds(transfer.model)
    assert not (weight_cache.folder(REPO, hub.commit) / "tensors").exists()


async def test_whole_files_in_a_hub_cache_are_used_at_either_end(transfer, hub, monkeypatch):
    for file in hub.folder.iterdir():
        hf_hub_download(REPO, file.name)
    hub.take_bytes()
    assert await transfer.load(REPO) == 0
    assert transfer.holds(transfer.model)

    monkeypatch.setattr("cake_runtime.weights.files.in_hub_cache", lambda *_: None)
    await transfer.start()
    assert await transfer.load(REPO) == transfer.needed
    assert transfer.holds(transfer.model)
    assert not hub.take_bytes()


async def test_an_assignment_without_an_offer_fails(transfer):
    await transfer.load()
    async with transfer.master() as master:
        master.link.send(ASSIGN)
        assert (await master.outcome()).reason == "ModelNotFound"


async def test_the_master_sends_nothing_but_offered_tensors(transfer):
    tensor = read_model(str(transfer.folder)).tensors[EMBEDDING]
    valid = RangeRequest(0, tensor.file, tensor.start, tensor.end)
    async with transfer.master() as master:
        with pytest.raises(BadFrame, match="out of turn"):
            master.session.handle(valid)
        master.session.offer()
        for change in ({"file": "config.json"}, {"start": 0}, {"end": 1 << 40}, {"end": 0}):
            with pytest.raises(BadFrame, match="not the model's"):
                master.session.handle(altered(valid, **change))
        assert not master.session.handle(Loaded((1, 1)))


def test_a_malformed_offer_is_refused(sharded):
    offer = weight_server_of(sharded[1]).offer
    assert checkpoint_of(offer).tensors == offer.tensors
    changes = [{"revision": "../x"}, {"on_hub": True, "model": "../x"}, {"config": b"[]"}]
    for flaw in ({"file": "../x"}, {"start": -4}, {"shape": (1,)}):
        changes.append({"tensors": {EMBEDDING: replace(offer.tensors[EMBEDDING], **flaw)}})
    for change in changes:
        with pytest.raises(BadFrame, match="the master's model was refused"):
            checkpoint_of(altered(offer, **change))
    names = {"..": "model", "Qwen/Qwen2.5-7B": "Qwen2.5-7B", "my -- model": "my-model"}
    for given, kept in names.items():
        assert cached_as(altered(offer, model=given)) == f"from-master/{kept}"


async def test_workers_with_weights_from_the_master_match_the_unsplit_model(
    rig, hub, tiny_checkpoint
):
    model, folder = tiny_checkpoint("qwen3")
    prompt = "Count from one to twenty.", 8
    for name in "ab":
        await rig.start_worker(name, OwnDevice(None, None, "cpu"))
    rig.write_split({"a": "0-1", "b": "2-3"})
    checkpoint = read_model(folder)
    shape = model_shape(checkpoint)
    load = workload(shape, context=256, dtype="float32")
    await rig.start_master(
        shape, Tokenizer(folder, checkpoint), load, weight_server=weight_server_of(folder)
    )
    await until(lambda: rig.pipeline.ready, 20)
    assert [await rig.text(*prompt, temperature=0)] == reference(model, folder, [prompt])
