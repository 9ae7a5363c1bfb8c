executable('step-bench', 'step_bench.c', dependencies: command_line)
executable('product-bench', 'product_bench.c', dependencies: kernels)
executable('make-shaped-model', 'make_shaped_model.c', dependencies: tiny_model)
executable('sampled-text', 'sampled_text.c', dependencies: command_line)
