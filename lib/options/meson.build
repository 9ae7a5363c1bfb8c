sources += files('options.c', 'table.c')
