#include "lib/calibrate/storage/snapshot.h"

#include "lib/calibrate/storage/saved_block.h"

#define PATIENCE 50

static oq_block_origin origin_of(const oq_snapshot *s, size_t index) {
    return (oq_block_origin){s->resume->identity, s->resume->previous ^ s->key, index, s->bytes};
}

/* The files are replaced one by one, so a kill may leave those of two snapshots. Their objects then differ. */
static json_t *examine(const oq_snapshot *s) {
    json_t *first = NULL;
    for (size_t index = 0; index < s->blocks && (first || !index); index++) {
        json_t *own;
        uint32_t crc32;
        oq_examine_saved_file(s->directory.text, origin_of(s, index), &own, &crc32);
        first = index ? first : json_incref(own);
        first = oq_json_unless(!json_equal(first, own), first);
        json_decref(own);
    }
    return oq_json_unless(oq_number_in(first, "format_version") != s->version, first);
}

oq_status oq_restore_snapshot(oq_snapshot *snapshot, json_t **progress, oq_error *err) {
    oq_snapshot *s = snapshot;
    *progress = NULL;
    OQ_TRY(oq_path_join(&s->directory, s->resume->directory.text, "polishing", err));
    if (oq_team_leads(s->resume->team) && s->resume->resumed)
        *progress = examine(s);
    OQ_TRY(oq_broadcast_json(s->resume->team, 0, progress, err));
    for (size_t index = 0; *progress && index < s->blocks; index++) {
        OQ_TRY(oq_load_saved_record(s->directory.text, index, s->store->device, s->on_device, s->bytes, err));
        oq_store_put(s->store, index * s->stride, s->on_device, s->bytes);
    }
    double guess = (double)s->blocks * (0.002 + 1e-9 * (double)s->bytes);
    s->due = oq_now() + PATIENCE * guess;
    return OQ_OK;
}

bool oq_snapshot_is_due(const oq_snapshot *snapshot) {
    return oq_team_leads(snapshot->resume->team) && oq_now() >= snapshot->due;
}

static oq_status save(const oq_snapshot *s, const json_t *progress, oq_error *err) {
    oq_device *device = s->store->device;
    OQ_TRY(oq_make_directories(s->directory.text, err));
    for (size_t index = 0; index < s->blocks; index++) {
        uint32_t crc32;
        oq_store_get(s->store, index * s->stride, s->on_device, s->bytes);
        OQ_TRY(device->ops->download(device, s->on_host, s->on_device, s->bytes, err));
        OQ_TRY(oq_save_block(s->directory.text, origin_of(s, index), s->on_host, progress, &crc32, err));
    }
    return OQ_OK;
}

oq_status oq_save_snapshot(oq_snapshot *snapshot, json_t *progress, oq_error *err) {
    double started = oq_now();
    int failed = json_object_set_new(progress, "format_version", json_integer(snapshot->version));
    oq_status status = !failed ? save(snapshot, progress, err) : OQ_NO_MEMORY(err);
    json_decref(progress);
    snapshot->due = oq_now() + PATIENCE * (oq_now() - started);
    return status;
}
