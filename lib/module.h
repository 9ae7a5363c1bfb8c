/* Parts that need libraries which most machines lack are modules, loaded only when they are used. */
#ifndef OQ_MODULE_H
#define OQ_MODULE_H

#include "lib/status.h"

typedef struct {
    const char *file, *symbol;
    const char *variable;      /* of the environment, which may give the file's path */
    const char *build_folder;  /* where a build tree has it */
    const char *name, *advice; /* for messages; the second says how to get it */
} oq_module;

/* Gives the address of the module's symbol. The module stays loaded. */
oq_status oq_load_module(const oq_module *module, const void **entry, oq_error *err);

#endif
