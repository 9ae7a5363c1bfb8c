"""Loading an output in transformers, which only this module needs."""

from typing import Any

from omniq._flags import PathName

# As lib/formats/compressed_tensors.c writes it, to stop transformers from running on random experts.
NEEDS_CONVERSION = "packed experts, for vLLM or omniq.load"
# The config and the weights both need these.
WHERE_FROM = {"cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"}


def register_experts(model_type: str) -> None:
    """transformers decodes packed experts only in the families for which it is told how to stack them."""
    from transformers import conversion_mapping
    from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter

    gate_and_up = ["experts.*.gate_proj.weight", "experts.*.up_proj.weight"]
    stacking: list[Any] = [
        WeightConverter(gate_and_up, "experts.gate_up_proj", [MergeModulelist(dim=0), Concatenate(dim=1)]),
        WeightConverter("experts.*.down_proj.weight", "experts.down_proj", [MergeModulelist(dim=0)]),
    ]
    if conversion_mapping.get_checkpoint_conversion_mapping(model_type) is None:
        conversion_mapping.register_checkpoint_conversion_mapping(model_type, stacking)


def load(model: PathName, **options: Any) -> Any:
    """Gives an output as a model of transformers. `options` go to `from_pretrained`.

    Unlike that, it also takes the packed experts of Gemma 4 and Qwen3-VL.
    """
    import transformers

    place = {key: value for key, value in options.items() if key in WHERE_FROM}
    config = transformers.AutoConfig.from_pretrained(model, **place)
    quantization = getattr(config, "quantization_config", {})
    if quantization.get("quantization_status") == NEEDS_CONVERSION:
        register_experts(config.get_text_config().model_type)
        quantization["quantization_status"] = "compressed"
        # from_pretrained applies no options to a config that it is given.
        own = [key for key in options if hasattr(config, key) and key not in ("dtype", "quantization_config")]
        config.update({key: options.pop(key) for key in own})
        options["config"] = config
    return getattr(transformers, config.architectures[0]).from_pretrained(model, **options)
