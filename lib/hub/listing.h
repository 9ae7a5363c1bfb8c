/* The hub's list of the files that a repository has at a revision. */
#ifndef OQ_HUB_LISTING_H
#define OQ_HUB_LISTING_H

#include "lib/hub/http.h"
#include "lib/io/tensor_set.h"

/* Fails as oq_http_send does. Release the listing after a failure too. */
oq_status oq_request_listing(oq_http *http, const char *repository, const char *revision, oq_retry_policy retry_policy,
                             json_t **listing, oq_http_reply *reply, oq_error *err);

const char *oq_listed_commit(const json_t *listing);
size_t oq_listed_count(const json_t *listing);

/* A name that is unfit to be a path reads as empty, which matches nothing. */
const char *oq_listed_name(const json_t *listing, size_t i);

/* A name from a config or an index must not come here, where it would be taken for a pattern. */
bool oq_is_listed(const json_t *listing, const char *pattern);

/* NULL if none of them is listed. */
const oq_weights_file *oq_first_listed(const json_t *listing, const oq_weights_file *files, size_t count);

/* Refuses the first key of `names` that is not listed. `named_by` is for the message. */
oq_status oq_require_listed(const json_t *listing, const char *repository, json_t *names, const char *named_by,
                            oq_error *err);

#endif
