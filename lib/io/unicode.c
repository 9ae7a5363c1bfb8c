#include "lib/io/unicode.h"

#include <errno.h>
#include <iconv.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

size_t oq_valid_utf8_prefix(const char *text, size_t length) {
    const uint8_t *bytes = (const uint8_t *)text;
    size_t at = 0;
    while (at < length) {
        utf8proc_int32_t code;
        utf8proc_ssize_t size = bytes[at] < 0x80 ? 1 : utf8proc_iterate(bytes + at, (ssize_t)(length - at), &code);
        if (size <= 0)
            break;
        at += (size_t)size;
    }
    return at;
}

oq_status oq_decode_text(const void *data, size_t size, const char *name, char **text, size_t *length, oq_error *err) {
    bool utf16 = size >= 2 && (memcmp(data, "\xff\xfe", 2) == 0 || memcmp(data, "\xfe\xff", 2) == 0);
    size_t mark = size >= 3 && memcmp(data, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    size_t left = size - mark, room = utf16 ? size / 2 * 3 : size;
    char *copy = malloc(room + 1), *end = copy;
    if (!copy)
        return OQ_NO_MEMORY(err);
    if (utf16) {
        iconv_t converter = iconv_open("UTF-8", "UTF-16");
        if ((intptr_t)converter == -1) {
            oq_set_message(err, "cannot convert %s from UTF-16: %s; save it as UTF-8 text", name, strerror(errno));
            free(copy);
            return OQ_ERR_UNSUPPORTED;
        }
        iconv(converter, &(char *){(char *)data}, &left, &end, &room);
        iconv_close(converter);
    } else if (left) {
        end = mempcpy(copy, (const char *)data + mark, left);
        left -= oq_valid_utf8_prefix(copy, left);
    }
    if (left) {
        free(copy);
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s is not valid %s at byte %zu; save it as UTF-8 text", name,
                       utf16 ? "UTF-16" : "UTF-8", size - left);
    }
    *end = '\0';
    *text = copy;
    *length = (size_t)(end - copy);
    return OQ_OK;
}
