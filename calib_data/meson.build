texts = {
  'calibration': files('text/reference.txt', 'text/prose.txt', 'text/dialogue.txt', 'text/code.txt', 'text/numbers.txt',
    'text/languages.txt'),
  'calibration-long': files('long/humanities.txt', 'long/science.txt', 'long/prose.txt', 'long/dialogue.txt',
    'long/technical.txt', 'long/code.txt', 'long/mathematics.txt', 'long/languages.txt'),
}

# Installed as well as linked in, so that users can add them to text of their own.
archives = []
foreach name, parts : texts
  archives += custom_target(input: parts, output: name + '.txt.gz', capture: true,
    command: [find_program('gzip'), '-9', '--no-name', '--stdout', '@INPUT@'],
    install: true, install_dir: get_option('datadir') / 'omniq')
endforeach

# Copying the source whenever an archive changes is what makes the compiler read the archive again.
builtin_source = custom_target(input: ['builtin.c', archives], output: 'embedded.c',
  command: ['cp', '@INPUT0@', '@OUTPUT@'])

builtin_text = declare_dependency(
  link_with: static_library('oq_builtin_text', builtin_source, include_directories: root_include,
    c_args: ['-DOQ_BUILTIN_TEXT="@0@"'.format(archives[0].full_path()),
      '-DOQ_LONG_TEXT="@0@"'.format(archives[1].full_path())]))
