#include "lib/hub/locate.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "lib/hub/download.h"
#include "lib/hub/side_files.h"
#include "lib/io/bounds.h"
#include "lib/io/gguf.h"
#include "lib/io/tensor_set.h"
#include "lib/notify.h"

#define CONFIG "config.json"
#define USE_SOURCE "pass the directory or the hub name (owner/name) of the model it was made from"

enum { LONGEST_LISTING = 64 << 20 };

typedef struct {
    const char *name, *revision;
    const oq_locate_options *options;
    oq_hub_cache cache;
    oq_http http;
} search;

static oq_status check_config(const search *s, const char *directory, oq_error *err) {
    if (!s->options->check_config || !oq_directory_has(directory, CONFIG))
        return OQ_OK;
    return s->options->check_config(directory, s->options->check_context, err);
}

/* ---- What is on this machine ---- */

static oq_status use_directory(const search *s, oq_path *directory, oq_error *err) {
    if (!s->options->accept_gguf && oq_find_gguf(s->name, directory) && !oq_find_weights_file(s->name))
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s holds a GGUF file; " USE_SOURCE, s->name);
    OQ_TRY(oq_path_join(directory, s->name, "snapshots", err));
    if (oq_is_directory(directory->text) && !oq_directory_has(s->name, CONFIG)) {
        if (!oq_hub_find_snapshot(s->name, s->revision, directory))
            return OQ_FAIL(err, OQ_ERR_INPUT,
                           "%s has no snapshot of revision %s; pass one of the directories under its snapshots/",
                           s->name, s->revision);
    } else if (s->options->revision) {
        return OQ_FAIL(err, OQ_ERR_INPUT, "--revision is for models on the hub, and %s is a directory; leave it out",
                       s->name);
    } else {
        OQ_TRY(oq_path_format(directory, err, "%s", s->name));
    }
    return check_config(s, directory->text, err);
}

static oq_status use_file(const search *s, oq_path *file, oq_error *err) {
    const char *path = s->name;
    bool is_gguf = fnmatch("*.gguf", path, FNM_CASEFOLD) == 0;
    if (is_gguf && s->options->accept_gguf) {
        if (!oq_is_file(path))
            return OQ_FAIL(err, OQ_ERR_INPUT, "%s is a pipe or a device; a regular file is needed", path);
        if (s->options->revision)
            return OQ_FAIL(err, OQ_ERR_INPUT, "--revision is for models on the hub, and %s is a file; leave it out",
                           path);
        return oq_path_format(file, err, "%s", path);
    }
    if (is_gguf)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s is a GGUF file; " USE_SOURCE, path);
    const char *slash = strrchr(path, '/');
    return OQ_FAIL(err, OQ_ERR_INPUT, "%s is a file; pass the directory that holds " CONFIG " and the weights (%.*s)",
                   path, slash ? (int)(slash - path) + 1 : 1, slash ? path : ".");
}

/* Gives an object whose keys are the files that the index names. */
static oq_status read_shard_names(const char *snapshot, const char *index_name, json_t **shards, oq_error *err) {
    oq_path path;
    json_t *index, *value;
    const char *tensor;
    *shards = NULL;
    OQ_TRY(oq_path_join(&path, snapshot, index_name, err));
    OQ_TRY(oq_json_read(path.text, &index, err));
    json_t *map = json_object_get(index, "weight_map");
    *shards = json_object();
    oq_status status = *shards ? OQ_OK : OQ_NO_MEMORY(err);
    if (json_object_size(map) == 0)
        status = OQ_FAIL(err, OQ_ERR_INPUT, "%s has no weight_map; try another --revision", path.text);
    json_object_foreach(map, tensor, value) {
        const char *shard = json_string_value(value);
        if (!shard || !oq_hub_is_relative_name(shard))
            status = OQ_FAIL(err, OQ_ERR_INPUT, "%s puts %s in something that is not a file of the model", path.text,
                             tensor);
        else if (status == OQ_OK && json_object_set_new(*shards, shard, json_true()) != 0)
            status = OQ_NO_MEMORY(err);
    }
    if (json_object_size(*shards) > OQ_MOST_SHARDS)
        status = OQ_FAIL(err, OQ_ERR_INPUT, "%s names more than %d shards; try another --revision", path.text,
                         OQ_MOST_SHARDS);
    json_decref(index);
    return status;
}

static oq_status require_cached(const char *snapshot, const char *name, oq_error *err) {
    return oq_directory_has(snapshot, name) ? OQ_OK : OQ_FAIL(err, OQ_ERR_INPUT, "its cached copy lacks %s", name);
}

/* On failure the message is a clause that says what the cache lacks. */
static oq_status find_cached(const search *s, oq_path *snapshot, oq_error *err) {
    if (!oq_hub_find_snapshot(s->cache.folder.text, s->revision, snapshot))
        return OQ_FAIL(err, OQ_ERR_INPUT, "revision %s is not cached in %s", s->revision, s->cache.folder.text);
    OQ_TRY(require_cached(snapshot->text, CONFIG, err));
    const oq_weights_file *weights = oq_find_weights_file(snapshot->text);
    if (!weights)
        return OQ_FAIL(err, OQ_ERR_INPUT, "its cached copy lacks the weights");
    if (!weights->is_index)
        return OQ_OK;
    json_t *shards;
    oq_status status = read_shard_names(snapshot->text, weights->name, &shards, err);
    for (void *at = json_object_iter(shards); at && status == OQ_OK; at = json_object_iter_next(shards, at))
        status = require_cached(snapshot->text, json_object_iter_key(at), err);
    json_decref(shards);
    return status;
}

/* ---- What is on the hub ---- */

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

static const char *listed_commit(const json_t *listing) {
    const char *commit = json_string_value(json_object_get(listing, "sha"));
    return commit && oq_hub_is_commit(commit) ? commit : NULL;
}

static size_t listed_count(const json_t *listing) {
    return json_array_size(json_object_get(listing, "siblings"));
}

/* A name that is unfit to be a path reads as empty, which matches nothing. */
static const char *listed_name(const json_t *listing, size_t i) {
    const json_t *file = json_array_get(json_object_get(listing, "siblings"), i);
    const char *name = json_string_value(json_object_get(file, "rfilename"));
    return name && oq_hub_is_relative_name(name) ? name : "";
}

/* A name from an index must not come here, where it would be taken for a pattern. */
static bool is_listed(const json_t *listing, const char *pattern) {
    for (size_t i = 0; i < listed_count(listing); i++)
        if (fnmatch(pattern, listed_name(listing, i), 0) == 0)
            return true;
    return false;
}

static oq_status request_listing(search *s, json_t **listing, oq_http_reply *reply, oq_error *err) {
    oq_path url, stage;
    OQ_TRY(oq_path_format(&stage, err, "looking up %s", s->name));
    OQ_TRY(oq_path_format(&url, err, "%s/api/models/%s/revision/", s->http.endpoint.text, s->name));
    OQ_TRY(oq_url_append(&url, s->revision, "-._", err));
    listing_text body = {0};
    oq_http_request request = {
        .url = url.text, .stage = stage.text, .sink = collect, .context = &body, .impatient = true};
    oq_status status = oq_http_send(&s->http, &request, reply, err);
    if (status == OQ_OK &&
        (oq_json_parse(body.text, body.length, url.text, listing, err) != OQ_OK || !listed_commit(*listing)))
        status = OQ_FAIL(err, OQ_ERR_IO, "the reply is not a list of files (check HF_ENDPOINT and any proxy)");
    free(body.text);
    return status;
}

static const oq_weights_file *listed_weights(const json_t *listing) {
    for (size_t i = 0; i < OQ_COUNT(oq_weights_files); i++)
        if (is_listed(listing, oq_weights_files[i].name))
            return &oq_weights_files[i];
    return NULL;
}

static oq_status refuse_without_weights(const search *s, const json_t *listing, oq_error *err) {
    const char *found = is_listed(listing, "adapter_config.json") ? " (it is an adapter: merge it into its base model)"
                        : is_listed(listing, "*.gguf")            ? " (it has GGUF files)"
                                                                  : "";
    return OQ_FAIL(err, OQ_ERR_INPUT,
                   "%s has no weights that omniq reads at revision %s%s; pass a repository or a --revision that has "
                   "model.safetensors, pytorch_model.bin or an index of their shards",
                   s->name, s->revision, found);
}

static oq_status require_listed(const oq_hub_source *source, const json_t *listing, json_t *shards, oq_error *err) {
    json_t *unlisted = json_copy(shards);
    if (!unlisted)
        return OQ_NO_MEMORY(err);
    for (size_t i = 0; i < listed_count(listing); i++)
        json_object_del(unlisted, listed_name(listing, i));
    const char *lacking = json_object_iter_key(json_object_iter(unlisted));
    oq_status status = lacking
                           ? OQ_FAIL(err, OQ_ERR_INPUT, "%s lacks %s, which its index names; try another --revision",
                                     source->repository, lacking)
                           : OQ_OK;
    json_decref(unlisted);
    return status;
}

static oq_status download_weights(const oq_hub_source *source, const json_t *listing, const oq_weights_file *weights,
                                  oq_error *err) {
    OQ_TRY(oq_hub_download(source, weights->name, err));
    if (!weights->is_index)
        return OQ_OK;
    json_t *shards;
    oq_status status = read_shard_names(source->snapshot, weights->name, &shards, err);
    if (status == OQ_OK)
        status = require_listed(source, listing, shards, err);
    for (void *at = json_object_iter(shards); at && status == OQ_OK; at = json_object_iter_next(shards, at))
        status = oq_hub_download(source, json_object_iter_key(at), err);
    json_decref(shards);
    return status;
}

/* The weights come last, so that a snapshot which has them is whole. The ref moves only then, so that a failed update
 * leaves the earlier snapshot in use. */
static oq_status download_model(search *s, const json_t *listing, oq_path *snapshot, oq_error *err) {
    const oq_weights_file *weights = listed_weights(listing);
    if (!weights)
        return refuse_without_weights(s, listing, err);
    if (!is_listed(listing, CONFIG))
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s has no " CONFIG "; pass a model in the transformers layout", s->name);
    oq_hub_source source = {&s->http, &s->cache, s->name, listed_commit(listing), snapshot->text};
    OQ_TRY(oq_path_format(snapshot, err, "%s/snapshots/%s", s->cache.folder.text, source.commit));
    OQ_TRY(oq_hub_download(&source, CONFIG, err));
    OQ_TRY(check_config(s, snapshot->text, err));
    for (size_t i = 0; i < listed_count(listing); i++)
        if (oq_is_side_file(listed_name(listing, i)) || strcmp(listed_name(listing, i), OQ_CARD_NAME) == 0)
            OQ_TRY(oq_hub_download(&source, listed_name(listing, i), err));
    OQ_TRY(download_weights(&source, listing, weights, err));
    if (oq_hub_write_ref(s->cache.folder.text, s->revision, source.commit, err) != OQ_OK)
        oq_note(s->options->progress, "%s; offline, this copy will need --revision %s", err->message, source.commit);
    return OQ_OK;
}

/* `err` holds the reason that the hub gave no listing. */
static oq_status fall_back_on_cache(const search *s, const oq_http_reply *reply, oq_path *snapshot, oq_error *err) {
    oq_error lack;
    if (find_cached(s, snapshot, &lack) == OQ_OK) {
        oq_note(s->options->progress, "cannot look up %s at %s: %s; using the cached copy", s->name,
                s->http.endpoint.text, err->message);
        return check_config(s, snapshot->text, err);
    }
    if (reply->code == 0)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "%s is not a directory, %s, and %s cannot be reached: %s; check the spelling and the network",
                       s->name, lack.message, s->http.endpoint.text, err->message);
    char what[320];
    snprintf(what, sizeof what, "revision %s", s->revision);
    return oq_http_explain(&s->http, reply, s->name, what, err);
}

static bool is_offline(void) {
    static const char *const yes[] = {"1", "on", "yes", "true"};
    const char *setting = oq_hub_setting("HF_HUB_OFFLINE");
    for (size_t i = 0; setting && i < OQ_COUNT(yes); i++)
        if (strcasecmp(setting, yes[i]) == 0)
            return true;
    return false;
}

static oq_status use_hub(search *s, oq_path *snapshot, oq_error *err) {
    OQ_TRY(oq_hub_cache_for(s->name, &s->cache, err));
    if (is_offline()) {
        if (find_cached(s, snapshot, err) == OQ_OK)
            return check_config(s, snapshot->text, err);
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "%s is not a directory, and %s; check the spelling, or unset HF_HUB_OFFLINE to download it",
                       s->name, err->message);
    }
    json_t *listing = NULL;
    oq_http_reply reply = {0};
    oq_status status = oq_http_open(&s->http, s->options->progress, err);
    if (status == OQ_OK) {
        status = request_listing(s, &listing, &reply, err);
        if (status == OQ_OK)
            status = download_model(s, listing, snapshot, err);
        else if (status == OQ_ERR_IO)
            status = fall_back_on_cache(s, &reply, snapshot, err);
    }
    json_decref(listing);
    oq_http_close(&s->http);
    return status;
}

oq_status oq_locate_model(const char *name, const oq_locate_options *options, oq_path *directory, oq_error *err) {
    search s = {.name = name, .revision = options->revision ? options->revision : "main", .options = options};
    if (!oq_hub_is_relative_name(s.revision))
        return OQ_FAIL(err, OQ_ERR_INPUT, "--revision \"%s\" is not the name of a branch, a tag or a commit",
                       s.revision);
    struct stat info;
    if (stat(name, &info) == 0)
        return S_ISDIR(info.st_mode) ? use_directory(&s, directory, err) : use_file(&s, directory, err);
    int reason = errno;
    if (oq_hub_is_repository_name(name) && lstat(name, &info) != 0) /* a broken link is still a local path */
        return use_hub(&s, directory, err);
    return OQ_FAIL(err, OQ_ERR_INPUT,
                   "cannot open the model \"%s\": %s; pass a model directory, or a hub name in the form owner/name",
                   name, strerror(reason));
}
