vector_sources = files('vector/attention.c', 'vector/convolution.c', 'vector/decode.c', 'vector/delta_rule.c',
  'vector/elementwise.c', 'vector/experts.c',
  'vector/fake_quant.c', 'vector/given_codes.c', 'vector/install.c', 'vector/linear.c', 'vector/norm.c',
  'vector/quantize_tokens.c', 'vector/score.c', 'vector/second_order.c', 'vector/training.c')

cpu_sources = files('cpu.c', 'host_memory.c', 'products.c')
cpu_dependencies = [base, openmp]
instruction_sets = {'portable': ['-DOQ_LANES=4']}
if host_machine.cpu_family() == 'x86_64'
  cpu_sources += files('bf16_gemm.c', 'int16_gemm.c', 'onednn_gemm.c', 'packed_bf16_gemm.c')
  cpu_dependencies += cc.find_library('dnnl', has_headers: 'dnnl.h')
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

# Like oneDNN's, this product fuses its multiply-adds. It is built everywhere, so that every processor tests it.
blocked_gemm = static_library('oq_blocked_gemm', 'blocked_gemm.c', c_args: '-ffp-contract=fast',
  dependencies: [base, openmp])

cpu = declare_dependency(
  link_with: static_library('oq_cpu', cpu_sources, link_with: vector_builds + [blocked_gemm],
    dependencies: cpu_dependencies),
  dependencies: cpu_dependencies)
