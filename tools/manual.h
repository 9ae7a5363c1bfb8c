/* Describes a command from its flags: as help, as a manual page, or for a shell to complete. */
#ifndef OQ_TOOLS_MANUAL_H
#define OQ_TOOLS_MANUAL_H

#include "tools/flags.h"

typedef struct {
    const char *name, *summary;
    const char *usage; /* the arguments, a blank line, and what it does */
    const char *examples;
    flag_table table;
} manual;

void print_help(const manual *m);

/* `kind` is man, bash, zsh or fish. */
bool print_manual(const manual *m, const char *kind, oq_error *err);

#endif
