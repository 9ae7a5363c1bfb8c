/* Reads a command line into the fields that oq_option describes. */
#ifndef OQ_TOOLS_FLAGS_H
#define OQ_TOOLS_FLAGS_H

#include "lib/omniq.h"

#define MOST_FLAGS 128

/* The first is also the one argument that needs no flag. */
typedef struct {
    oq_option flags[MOST_FLAGS];
    size_t count;
} flag_table;

flag_table describe_flags(oq_command command, void *options);
void add_flag(flag_table *table, oq_option flag);

/* Changes the arguments, and the fields point into them. Free the lists after a failure too. */
bool parse_flags(int argc, char **argv, const flag_table *table, oq_error *err);
void free_lists(const flag_table *table);

/* Fills in `err`, and gives false. */
bool refuse(oq_error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
