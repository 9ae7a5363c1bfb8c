sources += files('continuation.c', 'eval.c', 'generator.c', 'score.c')
