foreach name : ['files', 'json', 'tensor_set']
  test(name, executable('test_' + name, 'test_' + name + '.c', dependencies: test_support))
endforeach
