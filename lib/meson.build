subdir('io')
subdir('hub')
subdir('text')
subdir('output')
subdir('team')
subdir('sweep/show')

sources = files(
  'omniq.c',
  'graph/block.c', 'graph/builder.c', 'graph/graph.c', 'graph/let.c', 'graph/liveness.c', 'graph/passes.c',
  'graph/temp_weights.c',
  'models/config.c', 'models/model.c', 'models/names.c', 'models/patterns.c', 'models/positions.c', 'models/rope.c',
  'models/widths.c',
  'models/families/falcon.c', 'models/families/gemma.c', 'models/families/gpt2.c', 'models/families/llama.c',
  'models/families/llama_layout.c', 'models/families/mistral.c', 'models/families/opt.c', 'models/families/phi3.c',
  'models/families/qwen.c',
  'formats/awq.c', 'formats/card.c', 'formats/checkpoint.c', 'formats/compressed_config.c',
  'formats/compressed_tensors.c', 'formats/dense.c', 'formats/engines.c', 'formats/export.c', 'formats/format.c',
  'formats/gptq.c', 'formats/layers.c', 'formats/mlx.c', 'formats/origin.c', 'formats/parts.c', 'formats/scheme.c',
  'formats/gguf/blocks.c', 'formats/gguf/config.c', 'formats/gguf/format.c', 'formats/gguf/metadata.c',
  'formats/gguf/names.c', 'formats/gguf/recipes.c',
  'rewrite/plan.c', 'rewrite/regrid.c', 'rewrite/rewrite.c', 'rewrite/suggestion.c',
  'run/embedding.c', 'run/head.c', 'run/originals.c', 'run/runner.c', 'run/setup.c', 'run/shelf.c',
  'run/stream.c', 'run/windows.c',
  'eval/continuation.c', 'eval/eval.c', 'eval/generator.c', 'eval/predictions.c', 'eval/score.c', 'eval/stop_tokens.c',
  'calibrate/bands.c', 'calibrate/batches.c', 'calibrate/budget.c', 'calibrate/calibrate.c', 'calibrate/divergence.c',
  'calibrate/estimate.c', 'calibrate/experts.c', 'calibrate/feedback.c', 'calibrate/finish.c', 'calibrate/fold.c',
  'calibrate/identity.c', 'calibrate/job.c', 'calibrate/omniquant.c', 'calibrate/options.c', 'calibrate/polish.c',
  'calibrate/records.c', 'calibrate/report.c', 'calibrate/resume.c', 'calibrate/samples.c', 'calibrate/saved_block.c',
  'calibrate/second_order.c', 'calibrate/sensitivity.c', 'calibrate/settings.c', 'calibrate/shared_targets.c',
  'calibrate/start.c', 'calibrate/store.c', 'calibrate/tables.c', 'calibrate/targets.c', 'calibrate/trainer.c',
  'calibrate/training.c', 'calibrate/trouble.c', 'calibrate/tune.c', 'calibrate/work.c', 'calibrate/workbench.c',
  'sweep/command.c', 'sweep/directory.c', 'sweep/plan.c', 'sweep/points.c', 'sweep/results.c', 'sweep/sweep.c')

omniq_dependencies = [kernels, io, hub, text, output, team, sweep_show, builtin_text]
omniq_archive = static_library('oq_omniq', sources, dependencies: omniq_dependencies)
omniq = declare_dependency(link_with: omniq_archive, dependencies: omniq_dependencies)

# Options are passed by value, so the version must rise whenever one of their structs grows.
omniq_library = shared_library('omniq', link_whole: omniq_archive, dependencies: omniq_dependencies, soversion: '0',
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'omniq.map', link_depends: 'omniq.map',
  install: true)
install_headers('omniq.h')
import('pkgconfig').generate(name: 'omniq', description: 'Quantizes large language models',
  libraries: ['-L${libdir}', '-lomniq'])
