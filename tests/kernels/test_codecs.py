"""Our decoders beside the gguf package's, bit for bit, on the CPU and as the torch operations a GPU runs."""

import gguf
import numpy as np
import pytest
import torch

from quantfleet_kernels.decode import decode, decode_fields
from quantfleet_kernels.encode import codec_for, encode
from quantfleet_kernels.fields import split_rows
from quantfleet_kernels.formats import ALL_FORMATS, FORMATS, VLLM_FORMATS
from tests.support.noise import noise

CPU = torch.device("cpu")


def bits(values):
    """Unlike floats, these tell the two zeros apart. Every NaN is one."""
    assert values.dtype == np.float32
    return np.where(np.isnan(values), np.float32("nan"), values).view(np.uint32)


def assert_both_ways_give(expected, packed, fmt):
    columns = expected.shape[1]
    in_torch = codec_for(fmt, columns).decode_tensor(torch.tensor(packed))
    for decoded in (decode(fmt, packed.tobytes(), columns, CPU), in_torch):
        np.testing.assert_array_equal(bits(decoded.numpy()), bits(expected), strict=True)


@pytest.mark.parametrize("name", FORMATS)
def test_encoded_rows_decode_exactly_as_in_the_gguf_package(name):
    weight = noise("weight", 45, 512) * np.logspace(-9, 7, 45, dtype=np.float32)[:, None]
    weight[0] = 0
    packed = encode(weight, FORMATS[name])
    assert_both_ways_give(gguf.dequantize(packed, gguf.GGMLQuantizationType[name]), packed, FORMATS[name])


@pytest.mark.parametrize("name", FORMATS)
def test_so_do_any_bytes_in_any_shape(name):
    """Other programs write patterns that we never do, and a damaged scale must not become a sound one."""
    fmt, random = FORMATS[name], np.random.default_rng(0)
    for rows, blocks in [(1, 1), (4, 4), (17, 1), (131, 9), *random.integers(1, 12, (8, 2))]:
        packed = random.integers(0, 256, (rows, blocks * fmt.block_bytes), np.uint8)
        with np.errstate(all="ignore"):
            assert_both_ways_give(gguf.dequantize(packed, gguf.GGMLQuantizationType[name]), packed, fmt)


@pytest.mark.parametrize("fmt", VLLM_FORMATS.values(), ids=lambda fmt: fmt.name)
def test_the_safetensors_types_decode_alike_from_rows_and_from_fields(fmt):
    packed = encode(noise("weight", 21, 256), fmt)
    codes, scales, zero_points = split_rows(packed, fmt)
    points = torch.arange(256).byte().view(torch.float8_e4m3fn).float().numpy()
    if fmt.grids:
        points = np.arange(2**fmt.code_bits) - (0 if fmt.grids.has_zero_points else 2 ** (fmt.code_bits - 1))
    elif not fmt.is_fp8:
        points = np.arange(256).astype(np.int8)
    expected = decode_fields(codes, points, scales, zero_points, CPU)
    assert torch.equal(decode(fmt, packed, 256, CPU), expected)
    assert torch.equal(codec_for(fmt, 256).decode_tensor(torch.tensor(packed)), expected)


def test_a_scale_may_cover_several_rows():
    scales = np.float32([[1, 10], [100, 1000]])
    decoded = decode_fields(np.full((4, 2), 0x21, np.uint8), range(16), scales, None, CPU)
    assert decoded.tolist() == [[1, 2, 10, 20]] * 2 + [[100, 200, 1000, 2000]] * 2


@pytest.mark.parametrize("fmt", ALL_FORMATS.values(), ids=lambda fmt: fmt.name)
def test_decoding_on_a_device_never_reads_a_value_back(fmt):
    """The meta device holds no values, so anything that would wait for a GPU fails there."""
    decoded = decode(fmt, bytes(3 * fmt.row_bytes(256)), 256, torch.device("meta"))
    assert (decoded.shape, decoded.dtype, decoded.is_meta) == ((3, 256), torch.float32, True)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("fmt", ALL_FORMATS.values(), ids=lambda fmt: fmt.name)
def test_a_gpu_decodes_as_the_cpu_does(fmt):
    packed = encode(noise("weight", 45, 512), fmt)
    assert torch.equal(decode(fmt, packed, 512, torch.device("cuda")).cpu(), decode(fmt, packed, 512, CPU))


def test_no_rows_decode_to_none_and_part_of_one_is_refused():
    assert decode(FORMATS["Q4_K"], b"", 256, CPU).shape == (0, 256)
    with pytest.raises(ValueError, match="145 bytes are not whole Q4_K rows of 144"):
        decode(FORMATS["Q4_K"], bytes(145), 256, CPU)
