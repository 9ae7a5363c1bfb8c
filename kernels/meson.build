subdir('cpu')
subdir('cuda')

kernels = declare_dependency(
  link_with: static_library('oq_kernels', 'device.c', 'cuda/load.c', dependencies: cpu),
  dependencies: cpu)
