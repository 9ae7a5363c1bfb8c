foreach name : ['check', 'single_file', 'staging']
  test('output_' + name, executable('test_' + name, 'test_' + name + '.c', 'outputs.c',
    dependencies: [test_support, output]))
endforeach
