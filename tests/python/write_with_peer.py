"""write_with_peer.py TOOL FORMAT MODEL OUT: quantizes briefly with llm-compressor or AutoRound, and saves as it does.

It runs in .venv-peers, whose versions of PyTorch and transformers differ from the tests'.
"""

import sys

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

tool, layout, source, output = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(source)
tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE({"a": 0}, [])), pad_token="a")
windows = torch.from_numpy(np.load(f"{source}/tokens.npy")).long()

if tool == "auto-round":
    from auto_round import AutoRound

    settings = {"bits": 4, "group_size": 32, "sym": "awq" not in layout, "iters": 0, "disable_opt_rtn": True}
    AutoRound(model, tokenizer, device_map="cpu", **settings).quantize_and_save(output, format=layout)
else:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    data = Dataset.from_dict({"input_ids": windows.tolist(), "attention_mask": torch.ones_like(windows).tolist()})
    recipe = GPTQModifier(targets="Linear", scheme=layout, ignore=["lm_head"])
    oneshot(model=model, processor=tokenizer, dataset=data, recipe=recipe, num_calibration_samples=len(windows))
    model.save_pretrained(output, save_compressed=True)
