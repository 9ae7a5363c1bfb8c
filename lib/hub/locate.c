#include "lib/hub/locate.h"

#include <errno.h>
#include <fnmatch.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/hub/download.h"
#include "lib/hub/listing.h"
#include "lib/hub/side_files.h"
#include "lib/io/bounds.h"
#include "lib/io/gguf.h"
#include "lib/notify.h"

#define CONFIG "config.json"

/* Calls the options' check, unless the directory has no config.json or only an adapter's copy of one. */
static oq_status check_located(const oq_locate_options *options, const char *directory, oq_error *err) {
    if (!options->check_config || !oq_directory_has(directory, CONFIG) || oq_is_adapter_alone(directory))
        return OQ_OK;
    return options->check_config(directory, options->check_context, err);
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

/* The file that the config names, or else `usual`, which may be NULL. Release `config`, where the name lies. */
static oq_status choose_weights(const char *snapshot, const oq_weights_file *usual, json_t **config,
                                oq_weights_file *weights, oq_error *err) {
    *config = NULL;
    OQ_TRY(oq_json_read_if_present(snapshot, CONFIG, config, err));
    OQ_TRY(oq_named_weights_file(*config, weights, err));
    if (!weights->name && usual && *config)
        *weights = *usual;
    return OQ_OK;
}

/* ---- Whether the cache has a whole snapshot ---- */

static oq_status require_cached(const char *snapshot, const char *name, oq_error *err) {
    return oq_directory_has(snapshot, name) ? OQ_OK : OQ_FAIL(err, OQ_ERR_INPUT, "its cached copy lacks %s", name);
}

static oq_status require_weights(const char *snapshot, oq_weights_file weights, oq_error *err) {
    if (!weights.name)
        return OQ_FAIL(err, OQ_ERR_INPUT, "its cached copy lacks the weights");
    OQ_TRY(require_cached(snapshot, weights.name, err));
    if (!weights.is_index)
        return OQ_OK;
    json_t *shards;
    oq_status status = read_shard_names(snapshot, weights.name, &shards, err);
    for (void *at = json_object_iter(shards); at && status == OQ_OK; at = json_object_iter_next(shards, at))
        status = require_cached(snapshot, json_object_iter_key(at), err);
    json_decref(shards);
    return status;
}

/* On failure the message is a clause that says what the snapshot lacks. */
static oq_status require_whole_snapshot(const char *snapshot, oq_error *err) {
    if (oq_directory_has(snapshot, oq_adapter_files[0].name) || oq_directory_has(snapshot, oq_adapter_files[1].name))
        OQ_TRY(require_cached(snapshot, OQ_ADAPTER_CONFIG, err));
    else if (oq_directory_has(snapshot, OQ_ADAPTER_CONFIG))
        return OQ_FAIL(err, OQ_ERR_INPUT, "its cached copy lacks the adapter's weights");
    if (oq_is_adapter_alone(snapshot))
        return OQ_OK;
    OQ_TRY(require_cached(snapshot, CONFIG, err));
    json_t *config;
    oq_weights_file weights;
    oq_status status = choose_weights(snapshot, oq_find_weights_file(snapshot), &config, &weights, err);
    if (status == OQ_OK)
        status = require_weights(snapshot, weights, err);
    json_decref(config);
    return status;
}

/* ---- Fetching a snapshot ---- */

typedef struct {
    const oq_hub_source *source;
    const json_t *listing;
    const char *revision;
    const oq_locate_options *options;
    const oq_weights_file *adapter; /* may be NULL */
} fetch;

static oq_status refuse_without_weights(const fetch *f, oq_error *err) {
    return OQ_FAIL(err, OQ_ERR_INPUT,
                   "%s has no weights that omniq reads at revision %s%s; pass a repository or a --revision that has "
                   "model.safetensors, pytorch_model.bin or an index of their shards",
                   f->source->repository, f->revision,
                   oq_is_listed(f->listing, "*.gguf") ? " (it has GGUF files)" : "");
}

/* The names are the keys of an object, which this releases. */
static oq_status download_named(const fetch *f, json_t *names, const char *named_by, oq_error *err) {
    oq_status status = oq_require_listed(f->listing, f->source->repository, names, named_by, err);
    for (void *at = json_object_iter(names); at && status == OQ_OK; at = json_object_iter_next(names, at))
        status = oq_hub_download(f->source, json_object_iter_key(at), err);
    json_decref(names);
    return status;
}

static oq_status download_weights(const fetch *f, oq_weights_file weights, oq_error *err) {
    OQ_TRY(download_named(f, json_pack("{s:b}", weights.name, true), "its " CONFIG, err));
    if (!weights.is_index)
        return OQ_OK;
    json_t *shards;
    oq_status status = read_shard_names(f->source->snapshot, weights.name, &shards, err);
    if (status == OQ_OK)
        return download_named(f, shards, "its index", err);
    json_decref(shards);
    return status;
}

/* A cache that someone else filled through transformers has no card or licence, and may be read-only. */
static oq_status download_side_files(const fetch *f, oq_error *err) {
    const char *snapshot = f->source->snapshot;
    bool is_final = access(snapshot, W_OK) != 0 && require_whole_snapshot(snapshot, err) == OQ_OK;
    for (size_t i = 0; i < oq_listed_count(f->listing); i++) {
        const char *name = oq_listed_name(f->listing, i);
        if (!oq_is_side_file(name) && strcmp(name, OQ_CARD_NAME) != 0)
            continue;
        if (!is_final || !(oq_is_legal_name(name) || strcmp(name, OQ_CARD_NAME) == 0))
            OQ_TRY(oq_hub_download(f->source, name, err));
        else if (!oq_directory_has(snapshot, name))
            oq_note(f->options->progress, "note: the cache is read-only, and lacks %s of %s", name,
                    f->source->repository);
    }
    return OQ_OK;
}

/* The order is such that require_whole_snapshot passes only after the last file. */
static oq_status download_rest(const fetch *f, oq_weights_file weights, oq_error *err) {
    if (!weights.name && !f->adapter)
        return refuse_without_weights(f, err);
    if (weights.name)
        OQ_TRY(check_located(f->options, f->source->snapshot, err));
    OQ_TRY(download_side_files(f, err));
    if (f->adapter)
        OQ_TRY(oq_hub_download(f->source, f->adapter->name, err));
    if (weights.name)
        OQ_TRY(download_weights(f, weights, err));
    return oq_is_listed(f->listing, OQ_ADAPTER_CONFIG) ? oq_hub_download(f->source, OQ_ADAPTER_CONFIG, err) : OQ_OK;
}

static oq_status download_snapshot(const oq_hub_source *source, const json_t *listing, const char *revision,
                                   const oq_locate_options *options, oq_error *err) {
    fetch f = {source, listing, revision, options, NULL};
    if (oq_is_listed(listing, OQ_ADAPTER_CONFIG))
        f.adapter = oq_first_listed(listing, oq_adapter_files, OQ_COUNT(oq_adapter_files));
    const oq_weights_file *usual = oq_first_listed(listing, oq_weights_files, OQ_COUNT(oq_weights_files));
    if (oq_is_listed(listing, CONFIG))
        OQ_TRY(oq_hub_download(source, CONFIG, err));
    else if (usual && !f.adapter)
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s has no " CONFIG "; pass a model in the transformers layout",
                       source->repository);
    json_t *config;
    oq_weights_file weights;
    oq_status status = choose_weights(source->snapshot, usual, &config, &weights, err);
    if (status == OQ_OK)
        status = download_rest(&f, weights, err);
    json_decref(config);
    return status;
}

/* ---- From a name to a snapshot or a directory ---- */

#define USE_SOURCE "pass the directory or the hub name (owner/name) of the model it was made from"

typedef struct {
    const char *name, *revision;
    const oq_locate_options *options;
    bool prefers_cache;
    oq_hub_cache cache;
    oq_http http;
} search;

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
    return check_located(s->options, directory->text, err);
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

/* On failure the message is a clause that says what the cache lacks. */
static oq_status find_cached(const search *s, oq_path *snapshot, oq_error *err) {
    if (!oq_hub_find_snapshot(s->cache.folder.text, s->revision, snapshot))
        return OQ_FAIL(err, OQ_ERR_INPUT, "revision %s is not cached in %s", s->revision, s->cache.folder.text);
    return require_whole_snapshot(snapshot->text, err);
}

/* The ref moves last, so that a failed update leaves the earlier snapshot in use. */
static oq_status download_model(search *s, const json_t *listing, oq_path *snapshot, oq_error *err) {
    oq_hub_source source = {&s->http, &s->cache, s->name, oq_listed_commit(listing), snapshot->text};
    OQ_TRY(oq_path_format(snapshot, err, "%s/snapshots/%s", s->cache.folder.text, source.commit));
    OQ_TRY(download_snapshot(&source, listing, s->revision, s->options, err));
    if (oq_hub_write_ref(s->cache.folder.text, s->revision, source.commit, err) != OQ_OK)
        oq_note(s->options->progress, "%s; offline, this copy will need --revision %s", err->message, source.commit);
    return OQ_OK;
}

/* `err` holds the reason that the hub gave no listing. */
static oq_status fall_back_on_cache(const search *s, const oq_http_reply *reply, oq_path *snapshot, oq_error *err) {
    oq_error lack;
    if (find_cached(s, snapshot, &lack) == OQ_OK) {
        oq_note(s->options->progress, "note: cannot look up %s on the hub: %s; using the cached copy", s->name,
                err->message);
        return check_located(s->options, snapshot->text, err);
    }
    if (reply->code == 0)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "%s is not a directory, %s, and %s cannot be reached: %s; check the spelling and the network",
                       s->name, lack.message, s->http.endpoint.origin.text, err->message);
    char what[320];
    snprintf(what, sizeof what, "revision %s", s->revision);
    return oq_http_explain(&s->http, reply, s->name, what, err);
}

static bool has_tokenizer(const char *snapshot) {
    return oq_directory_has(snapshot, "tokenizer.json") || oq_directory_has(snapshot, "tokenizer.model") ||
           oq_directory_has(snapshot, "vocab.json");
}

static oq_status use_hub(search *s, oq_path *snapshot, oq_error *err) {
    OQ_TRY(oq_hub_cache_for(s->name, &s->cache, err));
    const char *offline_by = oq_hub_offline_by();
    bool is_cached = find_cached(s, snapshot, err) == OQ_OK;
    if (is_cached && (offline_by || s->prefers_cache))
        return check_located(s->options, snapshot->text, err);
    if (offline_by)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "%s is not a directory, and %s; check the spelling, or unset %s to download it", s->name,
                       err->message, offline_by);
    /* A busy hub is not waited for if the cache will do. */
    oq_retry_policy retry_policy = is_cached && has_tokenizer(snapshot->text) ? OQ_TRY_ONCE : OQ_RETRY_IF_REACHED;
    json_t *listing = NULL;
    oq_http_reply reply = {0};
    oq_status status = oq_http_open(&s->http, s->options->progress, err);
    if (status == OQ_OK) {
        status = oq_request_listing(&s->http, s->name, s->revision, retry_policy, &listing, &reply, err);
        if (status == OQ_OK)
            status = download_model(s, listing, snapshot, err);
        else if (status == OQ_ERR_IO)
            status = fall_back_on_cache(s, &reply, snapshot, err);
    }
    json_decref(listing);
    oq_http_close(&s->http);
    return status;
}

/* Without an adapter's base. With `prefers_cache`, the hub is not asked about a model that is cached whole. */
static oq_status locate_directory(const char *name, const oq_locate_options *options, bool prefers_cache,
                                  oq_path *directory, oq_error *err) {
    search s = {.name = name,
                .revision = options->revision ? options->revision : "main",
                .options = options,
                .prefers_cache = prefers_cache};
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

static oq_status locate_base(const json_t *adapter, oq_locate_options options, oq_path *base, oq_error *err) {
    const char *name = json_string_value(json_object_get(adapter, "base_model_name_or_path"));
    if (!name || !*name)
        return OQ_FAIL(err, OQ_ERR_INPUT, "it is not set; give the directory or the hub name of the base model there");
    options.revision = oq_is_directory(name) ? NULL : json_string_value(json_object_get(adapter, "revision"));
    options.accept_gguf = false;
    OQ_TRY(locate_directory(name, &options, !options.check_config, base, err));
    if (oq_is_adapter_alone(base->text))
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s is an adapter too; name a model with full weights", name);
    return OQ_OK;
}

oq_status oq_locate_base(const char *adapter_directory, const oq_locate_options *options, oq_path *base,
                         oq_error *err) {
    oq_path path;
    json_t *adapter;
    OQ_TRY(oq_path_join(&path, adapter_directory, OQ_ADAPTER_CONFIG, err));
    OQ_TRY(oq_json_read(path.text, &adapter, err));
    oq_status status = locate_base(adapter, *options, base, err);
    if (status != OQ_OK)
        oq_add_context(err, "%s: base_model_name_or_path", path.text);
    json_decref(adapter);
    return status;
}

oq_status oq_locate_model(const char *name, const oq_locate_options *options, oq_path *directory, oq_error *err) {
    oq_path base;
    OQ_TRY(locate_directory(name, options, false, directory, err));
    return oq_is_adapter_alone(directory->text) ? oq_locate_base(directory->text, options, &base, err) : OQ_OK;
}
