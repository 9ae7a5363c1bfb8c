sources += files('plan.c', 'rewrite.c', 'suggestion.c')
