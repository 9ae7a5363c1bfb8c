sources += files('config.c', 'directories.c', 'model.c', 'names.c', 'patterns.c', 'positions.c', 'rope.c', 'task.c', 'widths.c',
  'adapter/adapter.c', 'adapter/lora.c', 'adapter/modules.c', 'adapter/settings.c',
  'families/falcon.c', 'families/gemma.c', 'families/gpt2.c', 'families/llama.c', 'families/llama_layout.c',
  'families/mistral.c', 'families/opt.c', 'families/phi3.c', 'families/qwen.c')
