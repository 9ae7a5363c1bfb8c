sources += files('directory.c', 'plan.c', 'points.c', 'record.c', 'results.c', 'survey.c', 'sweep.c')
