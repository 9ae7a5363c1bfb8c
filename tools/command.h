/* What every command does around its call to the library: common flags, help, progress, the result and the exit code.
 */
#ifndef OQ_TOOLS_COMMAND_H
#define OQ_TOOLS_COMMAND_H

#include "lib/io/json.h"
#include "tools/console.h"
#include "tools/flags.h"

typedef struct {
    const char *name, *summary;
    const char *usage; /* the arguments, a blank line, and what it does */
    const char *examples;
    flag_table flags, more_flags;
    const char **model; /* takes the one argument that is not a flag */
    oq_device_options *device;
    oq_team **team; /* NULL for a command that ranks cannot share */

    void *context;
    /* A result that comes with a failure is shown too. */
    oq_status (*run)(void *context, const oq_progress *progress, char **json, oq_error *err);
    void (*print_table)(void *context, const json_t *result);
} command;

int command_main(const command *cmd, int argc, char **argv);

const char *text_at(const json_t *object, const char *key);

/* The lines of a table that give the format and the grids, and those that say where the output is and how to load it.
 */
void print_scheme(const json_t *report);
void print_output(const json_t *report, const char *output);

/* The lines of a table that give perplexity, KL and top-1 agreement. */
void print_scores(const json_t *scores);

#endif
