/* Reads a Python pickle of protocol 2 to 5 as data. Nothing is imported or called: a call becomes a value that says
 * what would have been called, and with what. */
#ifndef OQ_IO_PICKLE_H
#define OQ_IO_PICKLE_H

#include <stdbool.h>
#include <stdint.h>

#include "lib/status.h"

typedef enum {
    OQ_PICKLE_NONE,
    OQ_PICKLE_BOOL,        /* integer */
    OQ_PICKLE_INTEGER,     /* integer */
    OQ_PICKLE_BIG_INTEGER, /* bytes, little-endian */
    OQ_PICKLE_REAL,        /* bytes, big-endian */
    OQ_PICKLE_TEXT,        /* bytes, which may be anything and have no terminator */
    OQ_PICKLE_TUPLE,       /* items */
    OQ_PICKLE_LIST,        /* items */
    OQ_PICKLE_DICT,        /* items: keys and values in turn */
    OQ_PICKLE_GLOBAL,      /* integer: what the oq_pickle_globals function gave */
    OQ_PICKLE_CALL,        /* integer: the global; inner: a tuple of arguments; items: as in a dict, set afterwards */
    OQ_PICKLE_PERSISTENT,  /* inner: the id of something stored outside the pickle */
} oq_pickle_kind;

typedef struct oq_pickle_value oq_pickle_value;

typedef struct {
    oq_pickle_value **at;
    size_t count, capacity;
} oq_pickle_items;

/* Values may be shared and may form cycles, so follow them to a fixed depth only. */
struct oq_pickle_value {
    oq_pickle_kind kind;
    bool has_state; /* a call's result was given attributes, which are not kept */
    int64_t integer;
    const uint8_t *bytes; /* within the input */
    size_t length;
    const oq_pickle_value *inner;
    oq_pickle_items items;
};

/* Start from {0}, and free it after a failure too. */
typedef struct {
    const oq_pickle_value *root;
    oq_pickle_items values; /* all of them, whether or not the root leads there */
    size_t length;          /* of the input, up to the end of this pickle */
} oq_pickle;

/* Gives a number for a name such as "collections.OrderedDict", or -1 to have the pickle refused. */
typedef int oq_pickle_globals(const char *name);

/* `path` is for the message. */
oq_status oq_pickle_read(oq_pickle *pickle, const uint8_t *data, size_t size, oq_pickle_globals *globals,
                         const char *path, oq_error *err);
void oq_pickle_free(oq_pickle *pickle);

/* Both take NULL, so that lookups can be chained. An item that is not there is NULL. */
bool oq_pickle_is(const oq_pickle_value *value, oq_pickle_kind kind);
const oq_pickle_value *oq_pickle_item(const oq_pickle_value *value, size_t index);

#endif
