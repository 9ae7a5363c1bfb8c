output = declare_dependency(
  link_with: static_library('oq_output',
    files('check.c', 'contents.c', 'paths.c', 'staging.c', 'swap.c', 'workspace.c'),
    dependencies: io),
  dependencies: io)
