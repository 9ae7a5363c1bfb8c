sources += files('calibrate.c', 'checking.c', 'estimate.c', 'identity.c', 'job.c', 'method.c', 'options.c', 'prepare.c',
  'report.c', 'state.c', 'direct.c', 'widths.c', 'plan/budget.c', 'plan/presets.c', 'plan/samples.c', 'plan/schedule.c',
  'plan/settings.c', 'plan/text.c', 'plan/work.c', 'report/outcome.c', 'report/timing.c', 'stages/cholesky.c',
  'stages/compare.c', 'stages/fisher.c', 'stages/gptq.c', 'stages/gptq_experts.c', 'stages/gptq_solver.c',
  'stages/learned_rounding.c', 'stages/let_start.c', 'stages/lwc_let.c', 'stages/peaks.c', 'stages/polish.c',
  'stages/propagate.c', 'stages/rtn.c', 'stages/sampling.c', 'stages/sensitivity.c', 'stages/sinks.c',
  'stages/tables.c', 'stages/targets.c', 'storage/block_writer.c', 'storage/resume.c', 'storage/saved_block.c',
  'storage/shared_targets.c', 'storage/snapshot.c', 'train/divergence.c', 'train/fold.c', 'train/forward_cache.c',
  'train/loader.c', 'train/statistics.c', 'train/streams.c', 'train/trainer.c', 'train/tuner.c')
