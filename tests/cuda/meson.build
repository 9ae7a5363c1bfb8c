test_cuda_ops = executable('test-cuda-ops', 'test_cuda_ops.c', dependencies: op_harness)

if have_cuda
  test('cuda-ops-on-gpu', test_cuda_ops, depends: cuda_module, suite: 'cuda', timeout: 600)
  curand = declare_dependency(
    compile_args: ['-DOQ_HAVE_CURAND', '-isystem', cuda_library_dirs[0] / '..' / 'include'],
    dependencies: cc.find_library('curand', dirs: cuda_library_dirs))
else
  curand = declare_dependency()
endif
test('curand', executable('test-curand', 'test_curand.c', dependencies: [base, cmocka, curand]), suite: 'cuda')

add_languages('cpp', native: false)

emulated_sources = files('back_end.cc', 'emulator/card.cc', 'emulator/cublas.cc', 'emulator/curand.cc',
  'emulator/fibre.cc', 'emulator/memory.cc', 'emulator/nccl.cc', 'emulator/op_costs.cc', 'emulator/streams.cc',
  'emulator/threads.cc', 'emulator/timeline.cc')

emulation_flags = ['-Wshadow', '-ffp-contract=off', '-fno-math-errno', '-fno-strict-aliasing', '-Wno-unknown-pragmas',
  # The module holds its own stand-in for NCCL.
  '-DOQ_NCCL_LIBRARY="omniq-cuda-emulated.so"']
if not get_option('b_sanitize').contains('undefined')
  # A card faults on an unaligned access, so the emulation must too.
  emulation_flags += ['-fsanitize=alignment', '-fsanitize-undefined-trap-on-error']
endif
emulated_cuda = shared_module('omniq-cuda-emulated', emulated_sources, name_prefix: '',
  cpp_args: emulation_flags, include_directories: [root_include, include_directories('emulator/include')],
  link_args: '-Wl,-soname,omniq-cuda-emulated.so', gnu_symbol_visibility: 'hidden', override_options: ['cpp_std=c++17', 'optimization=2'])

# Each compute type on the oldest card that takes it, and each in another order.
foreach run : [['bf16', '80', 'descending'], ['f16', '70', 'shuffled'], ['f32', '60', 'ascending']]
  test('cuda-ops-emulated-' + run[0], test_cuda_ops, args: run[0], depends: emulated_cuda, suite: 'cuda', timeout: 600,
    env: {'OMNIQ_CUDA_MODULE': emulated_cuda.full_path(), 'OMNIQ_EMULATED_CAPABILITY': run[1],
          'OMNIQ_EMULATED_ORDER': run[2]})
endforeach

test('device', executable('test-device', 'test_device.c', c_args: have_cuda ? ['-DOQ_HAVE_CUDA_MODULE'] : [],
    dependencies: [op_harness, test_support]),
  args: [emulated_cuda, shared_module('stale-module', 'stale_module.c', include_directories: root_include)],
  depends: have_cuda ? [cuda_module] : [], suite: 'cuda', timeout: 120)
