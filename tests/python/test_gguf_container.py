"""The GGUF container against the `gguf` package: it writes, omniq reads and writes again, and it reads."""

import json
import subprocess

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFWriter
from gguf import GGUFValueType as Value

# The package sizes Q8_1, which no model file holds, by a layout that ggml has left behind.
TYPES = [kind for kind in GGMLQuantizationType if kind.name != "Q8_1"]
WRITTEN = {
    "count": (2**32 - 1, [Value.UINT32]),
    "real": (0.375, [Value.FLOAT32]),
    "flag": (True, [Value.BOOL]),
    "text": ("caf\u00e9\0!", [Value.STRING]),
    "integers": ([-(2**31), 7], [Value.ARRAY, Value.INT32]),
    "reals": ([-1.5, 2.0], [Value.ARRAY, Value.FLOAT32]),
    "flags": ([False, True], [Value.ARRAY, Value.BOOL]),
    "texts": (["", "\0", "a b"], [Value.ARRAY, Value.STRING]),
}
ONLY_READ = {
    "unwritten.u8": (255, [Value.UINT8]),
    "unwritten.i8": (-128, [Value.INT8]),
    "unwritten.u16": (65535, [Value.UINT16]),
    "unwritten.i16": ([-300, 300], [Value.ARRAY, Value.INT16]),
    "unwritten.u64": ([2**63 - 1, 2**63], [Value.ARRAY, Value.UINT64]),
    "unwritten.i64": (-(2**63), [Value.INT64]),
    "unwritten.f64": (0.1, [Value.FLOAT64]),
}


@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_every_type_survives_both_ways(alignment, build_dir, tmp_path):
    writer = GGUFWriter(tmp_path / "theirs.gguf", "llama")
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, (value, types) in (WRITTEN | ONLY_READ).items():
        writer.add_key_value(key, value, *types)
    generator = np.random.default_rng(1)
    tensors = {}
    for index, kind in enumerate(TYPES):
        elements, size = GGML_QUANT_SIZES[kind]
        outer = [2, 5, 7][: index % 4]
        data = generator.integers(256, size=[*outer, 3 * size], dtype=np.uint8)
        tensors[kind.name] = (kind, [*outer, 3 * elements], data.tobytes())
        writer.add_tensor(kind.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    found = json.loads(subprocess.check_output([build_dir / "tests/io/copy_gguf", tmp_path / "theirs.gguf", tmp_path]))
    for key, (value, _) in (WRITTEN | ONLY_READ).items():
        assert found[key] == value
    for name, (_, shape, _) in tensors.items():
        assert found[name] == f"{name} {shape}"

    ours = GGUFReader(tmp_path / "model.gguf")
    assert {key: (ours.fields[key].contents(), ours.fields[key].types) for key in WRITTEN} == WRITTEN
    assert {t.name: (t.tensor_type, t.shape[::-1].tolist(), t.data.tobytes()) for t in ours.tensors} == tensors
