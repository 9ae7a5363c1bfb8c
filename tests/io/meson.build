foreach name : ['files', 'gguf', 'json', 'tensor_set', 'tensor_writer']
  test(name, executable('test_' + name, 'test_' + name + '.c', dependencies: test_support))
endforeach
test('torch_file', executable('test_torch_file', 'test_torch_file.c', 'torch_samples.c', dependencies: test_support))

# For the Python tests.
executable('copy_gguf', 'copy_gguf.c', dependencies: test_support)
