/* Describes a command from its flags: as help, as a manual page, or for a shell to complete. */
#ifndef OQ_TOOLS_MANUAL_H
#define OQ_TOOLS_MANUAL_H

#include "tools/command.h"

typedef struct {
    const command *cmd;
    const flag_table *tables;
    size_t n_tables;
} manual;

void print_help(manual m);

/* `kind` is man, bash, zsh or fish. */
oq_status print_manual(manual m, const char *kind, oq_error *err);

#endif
