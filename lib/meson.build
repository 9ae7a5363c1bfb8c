subdir('io')
subdir('hub')
subdir('tokenizer')
subdir('corpus')
subdir('output')
subdir('ranks')
subdir('sweep/show')

sources = files('api.c')
subdir('options')
subdir('graph')
subdir('models')
subdir('formats')
subdir('formats/gguf')
subdir('rewrite')
subdir('run')
subdir('eval')
subdir('calibrate')
subdir('sweep')

omniq_dependencies = [kernels, io, hub, corpus, output, ranks, sweep_show, builtin_text]
omniq_archive = static_library('oq_omniq', sources, dependencies: omniq_dependencies)
omniq = declare_dependency(link_with: omniq_archive, dependencies: omniq_dependencies)

# Options are passed by value, so the version must rise whenever one of their structs grows.
omniq_library = shared_library('omniq', link_whole: omniq_archive, dependencies: omniq_dependencies, soversion: '1',
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'omniq.map', link_depends: 'omniq.map',
  install: true)
install_headers('omniq.h')
import('pkgconfig').generate(name: 'omniq', description: 'Quantizes large language models',
  libraries: ['-L${libdir}', '-lomniq'])
