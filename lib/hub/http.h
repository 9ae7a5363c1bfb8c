/* Requests to the hub, with its redirects, token and timeouts. */
#ifndef OQ_HUB_HTTP_H
#define OQ_HUB_HTTP_H

#include <curl/curl.h>

#include "lib/hub/environment.h"
#include "lib/omniq.h"

typedef struct {
    CURL *curl;
    oq_endpoint endpoint;
    char *login; /* the endpoint's, decoded; or NULL */
    char token[2048];
    const oq_progress *progress;
} oq_http;

/* Takes a piece of a successful reply, which belongs at `offset` in the whole. */
typedef oq_status oq_http_sink(void *context, const void *data, size_t size, uint64_t offset, oq_error *err);

typedef enum {
    OQ_RETRY,
    OQ_RETRY_IF_REACHED, /* give up at once if the first connection fails */
    OQ_TRY_ONCE
} oq_retry_policy;

typedef struct {
    const char *path; /* under the endpoint, from its first slash */
    const char *stage;
    oq_http_sink *sink; /* NULL asks for the headers alone */
    void *context;
    uint64_t offset; /* where to resume; moves on as data arrives */
    uint64_t size;   /* of the whole, for progress; 0 if unknown */
    oq_retry_policy retry_policy;
} oq_http_request;

typedef struct {
    long code;           /* 0 if no server answered */
    char error_code[64]; /* the hub's own name for a refusal */
    char tag[128];       /* the file's entity tag, without quotes */
    int64_t size;        /* the file's size, or -1 */
} oq_http_reply;

/* Close it even if this fails. */
oq_status oq_http_open(oq_http *http, const oq_progress *progress, oq_error *err);
void oq_http_close(oq_http *http);

/* Appends `text` with all but letters, digits and the characters in `unreserved` percent-encoded. */
oq_status oq_url_append(oq_path *url, const char *text, const char *unreserved, oq_error *err);

/* Retries what may pass. Anything but a complete, successful reply is OQ_ERR_IO, with the cause as the message,
 * which holds no address: those may carry a password or a signature. */
oq_status oq_http_send(oq_http *http, oq_http_request *request, oq_http_reply *reply, oq_error *err);

/* Turns a failure of oq_http_send into advice. `what` is the file or the revision that was asked for. */
oq_status oq_http_explain(const oq_http *http, const oq_http_reply *reply, const char *repository, const char *what,
                          oq_error *err);

#endif
