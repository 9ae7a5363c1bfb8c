test('formats', executable('test-formats', 'test_formats.c', dependencies: rig), timeout: 120)
test('safetensors', executable('test-safetensors', 'test_safetensors.c', dependencies: rig))
test('packing', executable('test-packing', 'test_packing.c', dependencies: rig))
