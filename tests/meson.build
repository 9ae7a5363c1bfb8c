cmocka = dependency('cmocka')
test_support = declare_dependency(
  link_with: static_library('test_support', 'support/scratch.c', dependencies: [io, cmocka]),
  dependencies: [io, cmocka])

tiny_model = declare_dependency(
  link_with: static_library('tiny_model', 'support/tiny_model.c', dependencies: omniq),
  dependencies: omniq)
executable('make-tiny-model', 'support/make_tiny_model.c', dependencies: tiny_model)
rig = declare_dependency(
  link_with: static_library('rig', 'support/rig.c', dependencies: [tiny_model, test_support]),
  dependencies: [tiny_model, test_support])

subdir('graph')
subdir('formats')
subdir('calibrate')
subdir('options')
subdir('io')
subdir('hub')
subdir('text')
subdir('output')
subdir('sweep')
subdir('fuzz')
subdir('kernels')
subdir('cuda')
