#include "lib/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

const char *oq_version(void) {
    return OQ_VERSION;
}

void oq_set_message(oq_error *err, const char *format, ...) {
    oq_error fresh; /* the arguments may point into err */
    va_list args;
    va_start(args, format);
    vsnprintf(fresh.message, sizeof fresh.message, format, args);
    va_end(args);
    memcpy(err->message, fresh.message, strlen(fresh.message) + 1);
}

void oq_add_context(oq_error *err, const char *format, ...) {
    oq_error context;
    va_list args;
    va_start(args, format);
    vsnprintf(context.message, sizeof context.message, format, args);
    va_end(args);
    oq_set_message(err, "%s: %s", context.message, err->message);
}
