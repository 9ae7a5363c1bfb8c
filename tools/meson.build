command_line = declare_dependency(
  link_with: static_library('oq_command', 'calibration_flags.c', 'command.c', 'console.c', 'flags.c',
    dependencies: omniq),
  dependencies: omniq)

commands = {}
foreach name : ['calibrate', 'eval', 'export', 'sweep']
  commands += {name: executable('omniq-' + name, name + '.c', dependencies: command_line, install: true)}
endforeach
