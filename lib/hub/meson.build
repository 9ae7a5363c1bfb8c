hub_dependencies = [io, dependency('libcurl'), dependency('nettle')]
hub_sources = files('cache.c', 'download.c', 'environment.c', 'http.c', 'listing.c', 'locate.c', 'public_config.c',
  'side_files.c')
hub = declare_dependency(
  link_with: static_library('oq_hub', hub_sources, dependencies: hub_dependencies),
  dependencies: hub_dependencies)
