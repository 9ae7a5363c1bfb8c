fuzz_sources = files('checks.c', 'fuzz.c', '../io/torch_samples.c',
  'targets/config.c',
  'targets/csv.c',
  'targets/gguf.c',
  'targets/json_records.c',
  'targets/npy.c',
  'targets/pickle.c',
  'targets/safetensors.c',
  'targets/saved_block.c',
  'targets/shard_index.c',
  'targets/text.c',
  'targets/tokenizer_json.c',
  'targets/tokenizer_model.c',
  'targets/torch_file.c',
  'targets/vocab_and_merges.c',
)

if get_option('libfuzzer')
  executable('fuzzer', 'libfuzzer.c', 'mutator.c', fuzz_sources, dependencies: [omniq, cmocka],
    link_args: ['-fsanitize=fuzzer', '-Wl,--wrap=oq_map_file,--wrap=oq_unmap_file'])
endif

test('fuzz_inputs', executable('replay', 'replay.c', fuzz_sources, dependencies: [omniq, cmocka]),
  args: meson.current_source_dir() / 'inputs')
test('limits', executable('test_limits', 'test_limits.c', dependencies: [omniq, test_support]), timeout: 120)
