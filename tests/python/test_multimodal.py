"""What lies around a language model is carried over, and images still go through the output."""

import json
import re

import pytest
import torch
from reference_models import LAYOUTS, load, make_layout
from safetensors.torch import load_file, save_file

IMAGE, START, END = 100, 101, 102
QWEN_TOKENS = {"image_token_id": IMAGE, "vision_start_token_id": START, "vision_end_token_id": END}


def with_image(patches):
    ids = torch.tensor([[5, 6, START, *[IMAGE] * patches, END, 7, 8, 9]])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def qwen_inputs():
    text = with_image(4)
    image = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    return text | image | {"mm_token_type_ids": (text["input_ids"] == IMAGE).int()}


def mistral_inputs():
    return with_image(4) | {"pixel_values": torch.randn(1, 3, 8, 8), "image_sizes": torch.tensor([[8, 8]])}


def gemma_inputs():
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6))[None]
    return with_image(4) | {"pixel_values": torch.rand(1, 36, 12), "image_position_ids": places}


def unified_inputs():
    places = torch.cartesian_prod(torch.arange(2), torch.arange(2))[None]
    return with_image(4) | {"pixel_values": torch.rand(1, 4, 108), "image_position_ids": places}


def muse_inputs():
    return with_image(4) | {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}


CASES = {
    "qwen2.5 vl": (QWEN_TOKENS, qwen_inputs),
    "qwen3 vl": (QWEN_TOKENS, qwen_inputs),
    "qwen3 vl moe": (QWEN_TOKENS, qwen_inputs),
    "qwen3.5": (QWEN_TOKENS, qwen_inputs),
    "qwen3.5 moe": (QWEN_TOKENS, qwen_inputs),
    "mistral3": ({"image_token_index": IMAGE}, mistral_inputs),
    "gemma4": ({"image_token_id": IMAGE}, gemma_inputs),
    "gemma4 unified": ({"image_token_id": IMAGE}, unified_inputs),
    "muse glimmer": ({"image_token_id": IMAGE}, muse_inputs),
}


@pytest.mark.parametrize("layout", CASES)
def test_an_image_and_a_prompt_run_through_the_output(omniq, package, tmp_path, layout):
    settings, make_inputs = CASES[layout]
    model, output = make_layout(tmp_path / "model", layout, **settings), tmp_path / "out"
    for name in "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json":
        (model / name).write_text(json.dumps({"processor_class": LAYOUTS[layout][0]}))
    omniq.calibrate(model, output, "--wbits", 8, "--let", "--effort", "quick")
    assert all((output / file.name).read_text() == file.read_text() for file in model.glob("*processor_config.json"))
    quantized = load(output, loader=package.load if layout == "qwen3 vl moe" else None)
    original, inputs, other = load(model), make_inputs(), make_inputs()
    with torch.no_grad():
        wanted, found, unrelated = (
            m(**x).logits[0, -3:] for m, x in ((original, inputs), (quantized, inputs), (original, other))
        )
    assert (found - wanted).norm() < 0.3 * (unrelated - wanted).norm()
    assert quantized.generate(**inputs, min_new_tokens=3, max_new_tokens=3).shape == (1, 14)


@pytest.mark.parametrize(("layout", "prefix"), [("qwen3.5", "mtp.layers.0."), ("glm4 moe", "model.layers.2.")])
def test_draft_layers_stay_in_float_and_are_ignored(omniq, tmp_path, layout, prefix):
    from compressed_tensors.utils.match import match_name

    model, output = make_layout(tmp_path / "model", layout), tmp_path / "out"
    drafts = {prefix + name: torch.randn(64, 64) for name in ("self_attn.o_proj.weight", "eh_proj.weight")}
    save_file(load_file(model / "model.safetensors") | drafts, model / "model.safetensors", {"format": "pt"})
    omniq.calibrate(model, output, "--method", "rtn")
    written = load_file(output / "model.safetensors")
    ignore = json.loads((output / "config.json").read_text())["quantization_config"]["ignore"]
    for name, tensor in drafts.items():
        assert torch.equal(written[name], tensor)
        assert any(match_name(name.removesuffix(".weight"), pattern) for pattern in ignore)
    omniq.calibrate(model, tmp_path / "gptq", "--method", "rtn", "--format", "gptq", "--symmetric")
    dynamic = json.loads((tmp_path / "gptq/config.json").read_text())["quantization_config"]["dynamic"]
    assert all(any(re.match(key.removeprefix("-:"), name) for key in dynamic) for name in drafts)
