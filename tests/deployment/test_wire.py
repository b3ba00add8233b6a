"""The codec, the stubs, and the allow-list of settings."""

import asyncio
import json
from pathlib import Path, PurePath

import pytest
import torch
from google.protobuf import descriptor_pb2
from hypothesis import given
from hypothesis import strategies as st

from fedopt.aggregators.base import Aggregator
from fedopt.config.resolve import resolve
from fedopt.core.errors import SettingsError
from fedopt.core.parts import KINDS
from fedopt.transport import federation_pb2 as pb
from fedopt.transport import stream
from fedopt.transport.codec import DTYPES
from fedopt.transport.contents import signature_difference
from fedopt.transport.settings import PLAIN_TEXT, ClientOptions, client_config, shared_settings
from fedopt.transport.study import StudyMismatch, read_study

ROOT = Path(__file__).parents[2]
SHAPES = st.lists(st.integers(0, 5), max_size=3)


def raw(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).untyped_storage().tolist()


@given(st.lists(st.tuples(st.sampled_from(sorted(DTYPES)), SHAPES), max_size=5), st.integers(1, 300))
def test_any_tensors_arrive_bit_for_bit_in_chunks_of_any_size(specs, chunk):
    rng, tensors = torch.Generator().manual_seed(chunk), {}
    for place, (name, shape) in enumerate(specs):
        bits = torch.randint(2 if name == "bool" else 256, (16 * 125,), generator=rng, dtype=torch.uint8)
        tensor = bits.view(DTYPES[name])[: torch.Size(shape).numel()].view(shape)
        tensors[str(place)] = tensor.permute(list(reversed(range(len(shape)))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream, "CHUNK_BYTES", chunk)
        frames = list(stream.Payload(tensors).frames(pb.Down(frozen=pb.Frozen())))
    padded = [byte for tensor in tensors.values() for byte in [*raw(tensor), *bytes(-tensor.nbytes % 64)]]
    assert b"".join(pb.Down.FromString(frame).data for frame in frames) == bytes(padded)

    async def read():
        return frames.pop(0)

    async def receive():
        incoming = stream.Stream(pb.Down, read, None)
        return await incoming.tensors(await incoming.receive("frozen"), len(padded))

    arrived = asyncio.run(receive())
    assert not frames
    assert {k: (t.dtype, t.shape, raw(t)) for k, t in arrived.items()} == {
        k: (t.dtype, t.shape, raw(t)) for k, t in tensors.items()
    }


def test_the_stubs_match_the_proto_and_ask_for_no_protobuf_version(tmp_path):
    protoc = pytest.importorskip("grpc_tools.protoc")
    out = tmp_path / "descriptors"
    assert protoc.main(["", f"-I{ROOT}", f"-o{out}", str(ROOT / "fedopt/transport/federation.proto")]) == 0
    (compiled,) = descriptor_pb2.FileDescriptorSet.FromString(out.read_bytes()).file
    for field in (field for message in compiled.message_type for field in message.field):
        field.ClearField("json_name")
    assert compiled == descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb)
    assert "runtime_version" not in Path(pb.__file__).read_text()


def test_a_model_with_its_tensors_in_another_order_differs():
    assert "'a' comes at another place" in signature_difference(
        '{"a": "x", "b": "x"}', '{"b": "x", "a": "x"}'
    )


@pytest.fixture
def marker(tmp_path):
    """A Python file that leaves a trace if it is run."""
    (tmp_path / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\ndef build(): ...\n")
    yield str(tmp_path / "code.py")
    assert not (tmp_path / "ran").exists()


def test_a_client_refuses_code_and_files_that_the_server_names(marker):
    code = f"{marker}:build"
    for settings in [
        {"model": code},
        {"model": {"name": code}},
        {"model": {"name": "file", "function": code}},
        {"model": {"name": "mlp", "function": code}},
        {"loss": code},
        {"loss": {"name": "file", "function": code}},
        {"client": {"optimizer": "os.system"}},
        {"server": {"warm_start": marker}},
        {"data": {"name": "mnist", "path": marker}},
        {"data": {"name": "mnist", "path": 3}},
        {"data": {"name": "table", "label": "y", "test_path": marker}},
        {"data": {"name": "hf", "dataset": "someone/something"}},
        {"data": [[[marker]]]},
        {"rounds": {"name": marker}},
    ]:
        with pytest.raises(SettingsError):
            client_config(json.dumps(settings), ClientOptions(partition=0))
    with pytest.raises(SettingsError, match=r"--set model\.weights=VALUE"):
        client_config(
            json.dumps({"model": {"name": "file", "weights": marker}}), ClientOptions(model="own.py:net")
        )


def test_a_client_ignores_what_is_each_machines_own(marker):
    theirs = {"plugins": [marker], "trackers": ["tensorboard"], "executor": "ray", "device": "cuda"}
    theirs["model"] = {"name": "file", "function": f"{marker}:build", "width": 3, "act": "theirs"}
    config = client_config(
        json.dumps(theirs), ClientOptions(model="own.py:net", overrides={"model.act": "gelu"})
    )
    assert (config.plugins, config.trackers, config.executor.name, config.device) == ((), (), "local", "auto")
    assert config.model.dump() == {"name": "own.py:net", "width": 3, "act": "gelu"}


def test_no_setting_on_the_list_of_plain_text_is_a_path():
    for kind, keys in PLAIN_TEXT.items():
        parts = KINDS[kind].registered().values()
        fields = [part.model_fields[key] for part in parts for key in keys if key in part.model_fields]
        assert fields and not any("Path" in str(field.annotation) for field in fields)


def test_every_built_in_part_reaches_a_client_unchanged():
    keys = {"algorithm": "algorithm", "partition": "partition", "model": "model", "loss": "loss"}
    cases = [{key: name} for kind, key in keys.items() for name in KINDS[kind].registered()]
    cases += [{"client": {"optimizer": name}} for name in KINDS["optimizer"].registered()]
    cases += [{"client": {"schedule": name}} for name in KINDS["schedule"].registered()]
    cases += [{"server": {"aggregator": name}} for name in KINDS["aggregator"].registered()]
    cases += [{"compression": name} for name in KINDS["compression"].registered()]
    cases += [{"privacy": {}}, {"loss": {"name": "cross-entropy", "class_weights": {"very ill": 2}}}]
    checked = 0
    for case in cases:
        try:
            config = resolve({"algorithm": "fedavg", **case})
        except SettingsError:  # it needs further settings
            continue
        parts = [config.model, config.loss or config.model, config.algorithm, config.client.optimizer]
        if any(part.name == "python" or not type(part).__module__.startswith("fedopt.") for part in parts):
            continue
        theirs, ours = (
            client_config(shared_settings(config), ClientOptions(partition=0)).dump(),
            config.dump(),
        )
        assert {**theirs, "server": None} == {**ours, "server": None}
        checked += 1
    assert checked > 50


def test_the_servers_paths_and_plugins_stay_on_the_server(tmp_path):
    class ServersOwn(Aggregator, name="servers-own"):
        @property
        def needs_accuracy(self):
            return True

    data = {"name": "table", "label": "y", "path": tmp_path / "sites", "test_path": tmp_path / "test.csv"}
    code = {"model": f"{tmp_path}/net.py:build", "loss": f"{tmp_path}/net.py:loss"}
    text = shared_settings(resolve({"data": data, **code, "server": {"aggregator": "servers-own"}}))
    assert str(tmp_path) not in text and "servers-own" not in text
    config = client_config(text, ClientOptions(data=Path("own.csv"), model="a.py:b", loss="a.py:c"))
    assert [value for _, value in config.data if isinstance(value, PurePath)] == [Path("own.csv")]
    assert config.client.reports_accuracy and config.loss.function == "a.py:c"


def test_a_client_with_settings_of_its_own_still_reports_its_accuracy():
    text = shared_settings(
        resolve({"algorithm": "ida", "server": {"aggregator": {"name": "ida", "intrac": True}}})
    )
    config = client_config(text, ClientOptions(partition=0, overrides={"client.batch_size": 7}))
    assert config.client.reports_accuracy and config.client.batch_size == 7


def test_what_is_sent_and_what_identifies_a_study():
    text = shared_settings(resolve({}))
    unsent = {
        "device",
        "executor",
        "trackers",
        "plugins",
        "deployment",
        "checkpoint_seconds",
        "accept_changes",
        "evaluate_clients",
    }
    assert (
        resolve({}).dump().keys() - json.loads(text).keys() <= unsent and not unsent & json.loads(text).keys()
    )
    options = ClientOptions(partition=0)
    _, study = read_study("run", text, options, None)
    resumed = {"rounds": 7, "stack": False, "evaluate_every": 3, "gather_mib": 1, "server": {"quorum": 2}}
    assert read_study("run", shared_settings(resolve(resumed)), options, study)[1] == study
    for key, other in {"seed": 1, "partition": {"local_test": 0.5}}.items():
        with pytest.raises(StudyMismatch, match=f"has changed `{key}"):
            read_study("run", shared_settings(resolve({key: other})), options, study)
