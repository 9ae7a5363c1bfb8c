dnnl = cc.find_library('dnnl', has_headers: 'dnnl.h')

vector_sources = files('vector/attention.c', 'vector/elementwise.c', 'vector/experts.c', 'vector/fake_quant.c',
  'vector/given_codes.c', 'vector/install.c', 'vector/linear.c', 'vector/norm.c', 'vector/quantize_tokens.c',
  'vector/score.c', 'vector/second_order.c', 'vector/training.c')

instruction_sets = {'portable': ['-DOQ_LANES=4']}
if host_machine.cpu_family() == 'x86_64'
  instruction_sets += {
    'avx2': ['-DOQ_LANES=8', '-mavx2'],
    'avx512': ['-DOQ_LANES=16', '-mavx512f', '-mavx512dq', '-mavx512bw', '-mavx512vl', '-mprefer-vector-width=512'],
  }
endif

vector_builds = []
foreach name, flags : instruction_sets
  vector_builds += static_library('oq_cpu_' + name, vector_sources,
    c_args: ['-DOQ_ISA=' + name] + flags, dependencies: [base, openmp])
endforeach

cpu = declare_dependency(
  link_with: static_library('oq_cpu', 'bf16_gemm.c', 'cpu.c', 'fit_grid.c', 'host_memory.c', link_with: vector_builds,
    dependencies: [base, openmp, dnnl]),
  dependencies: [base, openmp, dnnl])
