# Run by tests/python/test_hub*.py.
executable('locate_driver', 'locate_driver.c', dependencies: hub)

test('side_files', executable('test_side_files', 'test_side_files.c', dependencies: [test_support, hub]))
