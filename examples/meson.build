executable('calibrate', 'calibrate.c', include_directories: '../lib', link_with: omniq_library)
install_data('calibrate.c', install_dir: get_option('datadir') / 'doc/omniq/examples')
