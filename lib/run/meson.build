sources += files('background.c', 'embedding.c', 'head.c', 'originals.c', 'runner.c', 'sampler.c', 'setup.c',
  'store.c', 'windows.c')
