subdir('io')
subdir('hub')
subdir('text')
subdir('output')
subdir('sweep/show')

sources = files(
  'omniq.c',
  'graph/block.c', 'graph/builder.c', 'graph/graph.c', 'graph/let.c', 'graph/liveness.c', 'graph/passes.c',
  'graph/temp_weights.c',
  'models/config.c', 'models/model.c', 'models/names.c', 'models/patterns.c', 'models/positions.c', 'models/rope.c',
  'models/families/falcon.c', 'models/families/gemma.c', 'models/families/gpt2.c', 'models/families/llama.c',
  'models/families/llama_layout.c', 'models/families/mistral.c', 'models/families/opt.c', 'models/families/phi3.c',
  'models/families/qwen.c',
  'formats/awq.c', 'formats/card.c', 'formats/checkpoint.c', 'formats/compressed_config.c',
  'formats/compressed_tensors.c', 'formats/dense.c', 'formats/engines.c', 'formats/export.c', 'formats/format.c',
  'formats/gptq.c', 'formats/layers.c', 'formats/mlx.c', 'formats/parts.c', 'formats/scheme.c',
  'formats/gguf/blocks.c', 'formats/gguf/config.c', 'formats/gguf/format.c', 'formats/gguf/metadata.c',
  'formats/gguf/names.c', 'formats/gguf/recipes.c',
  'rewrite/plan.c', 'rewrite/regrid.c', 'rewrite/rewrite.c',
  'run/embedding.c', 'run/head.c', 'run/originals.c', 'run/runner.c', 'run/setup.c', 'run/stream.c', 'run/windows.c',
  'eval/eval.c', 'eval/predictions.c', 'eval/score.c',
  'eval/continuation.c', 'eval/generator.c', 'eval/stop_tokens.c',
  'calibrate/bands.c', 'calibrate/batches.c', 'calibrate/calibrate.c', 'calibrate/divergence.c',
  'calibrate/estimate.c', 'calibrate/experts.c',
  'calibrate/feedback.c', 'calibrate/finish.c', 'calibrate/fold.c', 'calibrate/omniquant.c', 'calibrate/options.c',
  'calibrate/polish.c', 'calibrate/records.c', 'calibrate/report.c', 'calibrate/samples.c', 'calibrate/second_order.c',
  'calibrate/settings.c', 'calibrate/start.c', 'calibrate/store.c', 'calibrate/tables.c',
   'calibrate/targets.c', 'calibrate/trainer.c',
  'calibrate/training.c', 'calibrate/tune.c', 'calibrate/work.c', 'calibrate/workbench.c')

omniq_dependencies = [kernels, io, hub, text, output, sweep_show, builtin_text]
omniq = declare_dependency(
  link_with: static_library('omniq', sources, dependencies: omniq_dependencies),
  dependencies: omniq_dependencies)
