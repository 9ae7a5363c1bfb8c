sources += files('blocks.c', 'choice.c', 'config.c', 'format.c', 'metadata.c', 'names.c', 'recipes.c')
