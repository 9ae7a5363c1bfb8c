sources += files('plan.c', 'rewrite.c')
