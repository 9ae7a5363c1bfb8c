#include "lib/text/protobuf.h"

static bool take_bytes(oq_span *message, uint64_t size, oq_span *taken) {
    if (size > message->size)
        return false;
    *taken = oq_span_slice(*message, 0, (size_t)size);
    *message = oq_span_slice(*message, (size_t)size, message->size);
    return true;
}

static bool take_varint(oq_span *message, uint64_t *value) {
    *value = 0;
    oq_span byte;
    for (unsigned shift = 0; shift < 64 && take_bytes(message, 1, &byte); shift += 7) {
        *value |= (uint64_t)(*byte.data & 0x7f) << shift;
        if (!(*byte.data & 0x80))
            return true;
    }
    return false;
}

static bool take_little_endian(oq_span *message, size_t size, uint64_t *value) {
    oq_span bytes;
    if (!take_bytes(message, size, &bytes))
        return false;
    for (*value = 0; size; size--)
        *value = *value << 8 | (uint8_t)bytes.data[size - 1];
    return true;
}

bool oq_protobuf_next(oq_span *message, oq_protobuf_field *field) {
    uint64_t tag, size;
    if (!take_varint(message, &tag) || !(tag >> 3))
        return false;
    *field = (oq_protobuf_field){.number = tag >> 3, .type = (oq_wire_type)(tag & 7)};
    switch (field->type) {
    case OQ_WIRE_VARINT:
        return take_varint(message, &field->value);
    case OQ_WIRE_FIXED64:
        return take_little_endian(message, 8, &field->value);
    case OQ_WIRE_FIXED32:
        return take_little_endian(message, 4, &field->value);
    case OQ_WIRE_BYTES:
        return take_varint(message, &size) && take_bytes(message, size, &field->bytes);
    default:
        return false;
    }
}
