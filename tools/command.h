/* What every command does around its call to the library: common flags, help, progress, the result and the exit code.
 */
#ifndef OQ_TOOLS_COMMAND_H
#define OQ_TOOLS_COMMAND_H

#include <jansson.h>

#include "tools/console.h"
#include "tools/manual.h"

typedef struct {
    manual about;
    oq_team **team; /* NULL for a command that ranks cannot share */

    void *options;
    /* A result that comes with a failure is shown too. */
    oq_status (*run)(void *options, const oq_progress *progress, char **json, oq_error *err);
    void (*print_table)(const void *options, const json_t *result);
} command;

/* Adds the flags that are about printing to the command's. */
int command_main(command *cmd, int argc, char **argv);

/* NULL and NaN for a key that holds no such thing. */
const char *text_at(const json_t *object, const char *key);
double number_at(const json_t *object, const char *key);

/* The lines of a table that give the format and the grids, and those that say where the output is and how to load it.
 */
void print_scheme(const json_t *report);
void print_output(const json_t *report, const char *output);

/* The lines of a table that give perplexity, KL and top-1 agreement. */
void print_scores(const json_t *scores);

#endif
