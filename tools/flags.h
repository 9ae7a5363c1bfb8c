/* Command-line parsing from a table, which also writes the help. */
#ifndef OQ_TOOLS_FLAGS_H
#define OQ_TOOLS_FLAGS_H

#include <stdio.h>

#include "lib/status.h"

typedef enum {
    FLAG_SET,     /* bool */
    FLAG_ON,      /* oq_switch */
    FLAG_OFF,     /* oq_switch */
    FLAG_TEXT,    /* const char * */
    FLAG_INTEGER, /* int64_t, not negative */
    FLAG_REAL,    /* double, not negative */
    FLAG_GROUP,   /* int64_t: a size, auto or channel */
    FLAG_BYTES,   /* int64_t: a number with an optional unit, such as 5GB or 1.5GiB */
    FLAG_WORDS,   /* word_list */
    FLAG_LIST,    /* value_list */
} flag_kind;

typedef struct {
    const char **names; /* free it */
    size_t count;
} word_list;

/* Values with commas between them. Set the kind, which is FLAG_INTEGER, FLAG_GROUP, FLAG_REAL or FLAG_TEXT. */
typedef struct {
    flag_kind kind;
    void *values; /* free it */
    size_t count;
} value_list;

typedef struct {
    const char *name; /* with its dashes */
    flag_kind kind;
    void *target;
    const char *placeholder;
    const char *help; /* NULL for another spelling of a flag, or one that a neighbour's help covers */
} flag;

typedef struct {
    const flag *flags;
    size_t count;
} flag_table;

/* The one argument that is not a flag goes to `model`. */
oq_status parse_flags(int argc, char **argv, const flag_table *tables, size_t n_tables, const char **model,
                      oq_error *err);

#endif
