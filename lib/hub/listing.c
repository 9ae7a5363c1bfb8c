#include "lib/hub/listing.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "lib/hub/cache.h"

enum { LONGEST_LISTING = 64 << 20 };

typedef struct {
    char *text;
    size_t length, capacity;
} listing_text;

static oq_status collect(void *context, const void *data, size_t size, uint64_t offset, oq_error *err) {
    listing_text *body = context;
    if (offset + size > LONGEST_LISTING)
        return OQ_FAIL(err, OQ_ERR_IO, "the reply is too long to be a list of files");
    if (offset + size >= body->capacity) {
        size_t capacity = 2 * (offset + size) + 1;
        char *grown = realloc(body->text, capacity);
        if (!grown)
            return OQ_NO_MEMORY(err);
        *body = (listing_text){.text = grown, .capacity = capacity};
    }
    memcpy(body->text + offset, data, size);
    body->length = offset + size;
    return OQ_OK;
}

const char *oq_listed_commit(const json_t *listing) {
    const char *commit = json_string_value(json_object_get(listing, "sha"));
    return commit && oq_hub_is_commit(commit) ? commit : NULL;
}

size_t oq_listed_count(const json_t *listing) {
    return json_array_size(json_object_get(listing, "siblings"));
}

const char *oq_listed_name(const json_t *listing, size_t i) {
    const json_t *file = json_array_get(json_object_get(listing, "siblings"), i);
    const char *name = json_string_value(json_object_get(file, "rfilename"));
    return name && oq_hub_is_relative_name(name) ? name : "";
}

bool oq_is_listed(const json_t *listing, const char *pattern) {
    for (size_t i = 0; i < oq_listed_count(listing); i++)
        if (fnmatch(pattern, oq_listed_name(listing, i), 0) == 0)
            return true;
    return false;
}

oq_status oq_request_listing(oq_http *http, const char *repository, const char *revision, oq_retry_policy retry_policy,
                             json_t **listing, oq_http_reply *reply, oq_error *err) {
    oq_path url, stage;
    OQ_TRY(oq_path_format(&stage, err, "looking up %s", repository));
    OQ_TRY(oq_path_format(&url, err, "/api/models/%s/revision/", repository));
    OQ_TRY(oq_url_append(&url, revision, "-._", err));
    listing_text body = {0};
    oq_http_request request = {
        .path = url.text, .stage = stage.text, .sink = collect, .context = &body, .retry_policy = retry_policy};
    oq_status status = oq_http_send(http, &request, reply, err);
    if (status == OQ_OK &&
        (oq_json_parse(body.text, body.length, url.text, listing, err) != OQ_OK || !oq_listed_commit(*listing)))
        status = OQ_FAIL(err, OQ_ERR_IO, "the reply is not a list of files (check HF_ENDPOINT and any proxy)");
    free(body.text);
    return status;
}

const oq_weights_file *oq_first_listed(const json_t *listing, const oq_weights_file *files, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (oq_is_listed(listing, files[i].name))
            return &files[i];
    return NULL;
}

oq_status oq_require_listed(const json_t *listing, const char *repository, json_t *names, const char *named_by,
                            oq_error *err) {
    json_t *unlisted = json_copy(names);
    if (!unlisted)
        return OQ_NO_MEMORY(err);
    for (size_t i = 0; i < oq_listed_count(listing); i++)
        json_object_del(unlisted, oq_listed_name(listing, i));
    const char *lacking = json_object_iter_key(json_object_iter(unlisted));
    oq_status status = lacking ? OQ_FAIL(err, OQ_ERR_INPUT, "%s lacks %s, which %s names; try another --revision",
                                         repository, lacking, named_by)
                               : OQ_OK;
    json_decref(unlisted);
    return status;
}
