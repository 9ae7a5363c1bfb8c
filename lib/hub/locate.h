/* From the name that a user gives a model to a directory that holds it. */
#ifndef OQ_HUB_LOCATE_H
#define OQ_HUB_LOCATE_H

#include "lib/io/files.h"
#include "lib/omniq.h"
#include "lib/status.h"

typedef oq_status oq_config_check(const char *directory, void *context, oq_error *err);

typedef struct {
    const char *revision; /* a branch, tag or commit; NULL means main */
    /* May be NULL. Called once, when config.json is there and before any weights are fetched, so that a model which
     * cannot be used costs no download. Also called for a local directory that has a config.json. */
    oq_config_check *check_config;
    void *check_context;
    const oq_progress *progress;
    bool accept_gguf; /* a local .gguf file is then a model too, and is returned as it is */
} oq_locate_options;

/* An existing directory is itself, except that a repository folder of the hub cache leads to one of its snapshots.
 * Otherwise `owner/name` is fetched into the cache that huggingface_hub uses: its config, side files and weights,
 * which are safetensors if it has them. A wrong, gated or unavailable name is OQ_ERR_INPUT; a failed transfer is
 * OQ_ERR_IO. The base model of an adapter is fetched and checked too. */
oq_status oq_locate_model(const char *name, const oq_locate_options *options, oq_path *directory, oq_error *err);

/* Locates an adapter's base_model_name_or_path: a directory, which as in transformers is relative to the working one,
 * or a hub name at the adapter's `revision`. That of the options is not used. Options without a check are for opening a
 * model that was located before, so a cached base is then taken without asking the hub. */
oq_status oq_locate_base(const char *adapter_directory, const oq_locate_options *options, oq_path *base, oq_error *err);

#endif
