import json
import random
import struct

import gguf
import numpy as np
import pytest
from safetensors.numpy import save

from cluster.errors import InputError
from workers.containers.gguf.header import Typed, pack_header, padding, read_gguf_header
from workers.containers.gguf.imatrix import Imatrix, parse_imatrix
from workers.containers.safetensors.header import read_safetensors_header
from workers.tensors import stored_bytes


def read(parser, data):
    return parser(lambda start, length: data[start : start + length], len(data), "file")


def random_gguf(rng):
    metadata = {
        "text": "é中" * rng.randrange(1, 9),
        "count": rng.randrange(2**32),
        "ratio": 0.25,
        "flag": rng.random() < 0.5,
        "words": [str(rng.random()) for _ in range(rng.randrange(1, 5))],
        "signed": Typed(gguf.GGUFValueType.INT32, [-1, rng.randrange(99)]),
    }
    kinds = ["F32", "F16", "Q8_0", "Q4_K", "Q6_K", "NVFP4"]
    table = [
        (f"t{index}", rng.choice(kinds), (rng.randrange(1, 4), 256)) for index in range(rng.randrange(1, 6))
    ]
    blocks = [rng.randbytes(stored_bytes(kind, shape)) for _, kind, shape in table]
    data = pack_header(metadata, table) + b"".join(block + bytes(padding(len(block))) for block in blocks)
    return {key: getattr(value, "value", value) for key, value in metadata.items()}, table, blocks, data


@pytest.mark.parametrize("seed", range(20))
def test_gguf_headers_read_the_same_here_and_in_the_gguf_package(seed, tmp_path):
    metadata, table, blocks, data = random_gguf(random.Random(seed))
    (tmp_path / "file").write_bytes(data)
    ours, theirs = read(read_gguf_header, data), gguf.GGUFReader(tmp_path / "file")
    assert ours.metadata == metadata == {key: theirs.fields[key].contents() for key in metadata}
    assert [(entry.name, entry.type, entry.shape) for entry in ours.tensors] == table
    assert [data[entry.offset : entry.offset + entry.size] for entry in ours.tensors] == blocks
    assert [tensor.data.tobytes() for tensor in theirs.tensors] == blocks


def example_imatrix():
    rng = np.random.default_rng(0)
    sums = {name: rng.random((1, 24), np.float32) for name in ("blk.0.attn_q.weight", "output.weight")}
    return Imatrix(sums, dict.fromkeys(sums, np.array([1024], np.float32)), 2, 512, ("text.txt",))


@pytest.mark.parametrize("form", ["to_gguf", "to_legacy"])
def test_imatrix_forms_keep_the_importance(form):
    original = example_imatrix()
    parsed = parse_imatrix(getattr(original, form)(), "file")
    assert parsed.chunk_count == 2
    for name in original.sums:
        np.testing.assert_allclose(parsed.importance(name), original.sums[name][0] / 1024, rtol=1e-6)


def test_a_spoiled_imatrix_is_refused_by_name():
    imatrix = example_imatrix()
    imatrix.sums["output.weight"][0, 3] = np.nan
    with pytest.raises(InputError, match=r"output\.weight has negative or non-finite"):
        parse_imatrix(imatrix.to_gguf(), "file")


SAFETENSORS = save({"a": np.ones((3, 4), np.float32), "b": np.ones(5, np.float16)}, {"format": "pt"})
SAMPLES = {
    "safetensors": (SAFETENSORS, lambda data: read(read_safetensors_header, data)),
    "gguf": (random_gguf(random.Random(1))[3], lambda data: read(read_gguf_header, data)),
    "imatrix": (example_imatrix().to_gguf(), lambda data: parse_imatrix(data, "file")),
    "legacy imatrix": (example_imatrix().to_legacy(), lambda data: parse_imatrix(data, "file")),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_damage_gives_a_message_and_never_a_crash(name):
    sample, parse = SAMPLES[name]
    rng, refused = random.Random(0), 0
    for _ in range(1500):
        data = bytearray(sample[: rng.choice([len(sample), rng.randrange(1, len(sample))])])
        for _ in range(rng.randrange(1, 4)):
            data[rng.randrange(min(len(data), 400))] = rng.choice([0, 1, 9, 255, rng.randrange(256)])
        try:
            parse(bytes(data))
        except InputError:
            refused += 1
    assert refused > 500


def with_header(text, data_bytes):
    return struct.pack("<Q", len(text)) + text.encode() + bytes(data_bytes)


def entry(begin, end, shape=(1,)):
    return {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (SAFETENSORS[:-1], "header promises"),
        (b"", "declares a header"),
        (struct.pack("<Q", 2**60) + bytes(99), "declares a header"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (with_header(json.dumps({"a": entry(0, 4), "b": entry(2, 6)}), 6), "b does not start"),
        (with_header(json.dumps({"a": entry(0, 4, [2**40])}), 4), "disagrees with its shape"),
        (with_header('{"a": 1, "a": 2}', 0), "appears twice"),
        (with_header("[" * 100_000, 0), "not a table"),
    ],
)
def test_unsound_safetensors_are_refused_with_the_cause(data, cause):
    with pytest.raises(InputError, match=cause):
        read(read_safetensors_header, data)
