/* The wire format of Protocol Buffers, read without a schema. */
#ifndef OQ_TEXT_PROTOBUF_H
#define OQ_TEXT_PROTOBUF_H

#include <stdint.h>

#include "lib/text/span.h"

typedef enum { OQ_WIRE_VARINT = 0, OQ_WIRE_FIXED64 = 1, OQ_WIRE_BYTES = 2, OQ_WIRE_FIXED32 = 5 } oq_wire_type;

typedef struct {
    uint64_t number;
    oq_wire_type type;
    uint64_t value; /* of a number; a float's bits */
    oq_span bytes;  /* of a string or a nested message */
} oq_protobuf_field;

/* Takes the first field off `message`. False if it is malformed or cut short. */
bool oq_protobuf_next(oq_span *message, oq_protobuf_field *field);

#endif
