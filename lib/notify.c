#include "lib/notify.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

bool oq_goes_on(const oq_progress *progress, const char *stage, double fraction) {
    return !progress || !progress->advance || progress->advance(progress->context, stage, fraction);
}

oq_status oq_advance(const oq_progress *progress, const char *stage, double fraction, oq_error *err) {
    if (!oq_goes_on(progress, stage, fraction))
        return OQ_FAIL(err, OQ_ERR_CANCELLED, "stopped while %s", stage);
    return OQ_OK;
}

void oq_note(const oq_progress *progress, const char *format, ...) {
    if (!progress || !progress->note)
        return;
    char line[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    progress->note(progress->context, line);
}

bool oq_is_remark(const char *line) {
    return strncmp(line, "note: ", strlen("note: ")) == 0 || strncmp(line, "warning: ", strlen("warning: ")) == 0;
}
