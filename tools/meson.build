command_line = declare_dependency(
  link_with: static_library('oq_command', 'command.c', 'console.c', 'flags.c', dependencies: omniq),
  dependencies: omniq)

executable('omniq-calibrate', 'calibrate.c', dependencies: command_line, install: true)
executable('omniq-eval', 'eval.c', 'columns.c', dependencies: command_line, install: true)
executable('omniq-export', 'export.c', dependencies: command_line, install: true)
