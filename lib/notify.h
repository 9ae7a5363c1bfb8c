/* The library's side of oq_progress. The observer, and either of its functions, may be NULL. */
#ifndef OQ_NOTIFY_H
#define OQ_NOTIFY_H

#include "lib/omniq.h"
#include "lib/status.h"

oq_status oq_advance(const oq_progress *progress, const char *stage, double fraction, oq_error *err);

/* The same for an observer that passes calls on: false to stop. */
bool oq_goes_on(const oq_progress *progress, const char *stage, double fraction);

void oq_note(const oq_progress *progress, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Whether a line is a note or a warning about the result, and not news of the work. */
bool oq_is_remark(const char *line);

#endif
