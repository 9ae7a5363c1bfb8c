/* How the library reports failure. It never prints or exits: it returns a status and fills in a message. */
#ifndef OQ_STATUS_H
#define OQ_STATUS_H

#include "lib/omniq.h"

#ifdef __cplusplus
extern "C" {
#endif

void oq_set_message(oq_error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Puts "context: " before the message that is already there. */
void oq_add_context(oq_error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Fills in err and yields status. A macro, so that static analysis can see which status comes back. */
#define OQ_FAIL(err, status, ...) (oq_set_message((err), __VA_ARGS__), (status))
#define OQ_NO_MEMORY(err) OQ_FAIL((err), OQ_ERR_MEMORY, "out of memory")

/* Returns from the calling function if the call fails. For use where there is nothing to clean up. */
#define OQ_TRY(call)                                                                                                   \
    do {                                                                                                               \
        oq_status tried_ = (call);                                                                                     \
        if (tried_ != OQ_OK)                                                                                           \
            return tried_;                                                                                             \
    } while (0)

#define OQ_COUNT(array) (sizeof(array) / sizeof((array)[0]))

#ifdef __cplusplus
}
#endif

#endif
