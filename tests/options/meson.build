test('options', executable('test-options', 'test_options.c', dependencies: [rig, command_line]),
  args: [meson.project_build_root() / 'tools', meson.project_source_root()], depends: commands)
