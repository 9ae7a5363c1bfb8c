#include "lib/calibrate/storage/resume.h"

#include <stdlib.h>

#include "lib/calibrate/storage/saved_block.h"
#include "lib/notify.h"
#include "lib/output/workspace.h"

#define RUN_NAME "run.json"

size_t oq_count_saved_blocks(const char *directory, size_t blocks) {
    size_t count = 0;
    for (size_t index = 0; index < blocks; index++) {
        oq_path path;
        oq_error too_long;
        count += oq_saved_block_path(&path, directory, index, &too_long) == OQ_OK && oq_is_file(path.text);
    }
    return count;
}

static uint32_t checksum_of(const json_t *run) {
    json_t *both = json_pack("[O?, O?]", json_object_get(run, "identity"), json_object_get(run, "widths"));
    uint32_t crc32 = oq_json_crc32(both);
    json_decref(both);
    return crc32;
}

/* Each block also carries the checksum, so a run.json that is damaged costs only the naming of differences. */
static json_t *read_run(const char *directory) {
    json_t *run = NULL;
    oq_error damaged;
    if (oq_json_read_if_present(directory, RUN_NAME, &run, &damaged) != OQ_OK)
        return NULL;
    if (json_integer_value(json_object_get(run, "crc32")) == checksum_of(run))
        return run;
    json_decref(run);
    return NULL;
}

static char *for_people(const json_t *value) {
    if (!value || json_is_null(value))
        return strdup("none");
    return json_is_string(value) ? strdup(json_string_value(value))
                                 : json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(9));
}

/* NULL if `other` has all that `one` has. */
static const char *first_difference(const json_t *one, const json_t *other) {
    const char *name;
    json_t *value;
    json_object_foreach((json_t *)one, name, value) {
        if (!json_equal(value, json_object_get(other, name)))
            return name;
    }
    return NULL;
}

bool oq_name_difference(const json_t *earlier, json_t *now, oq_error *difference) {
    const char *name = first_difference(now, earlier);
    name = name ? name : first_difference(earlier, now); /* an option that only the earlier run was given */
    if (!name)
        return false;
    char *was = for_people(json_object_get(earlier, name)), *is = for_people(json_object_get(now, name));
    oq_set_message(difference, "another %s (%.200s, against %.200s here)", name, was ? was : "?", is ? is : "?");
    free(was);
    free(is);
    return true;
}

static oq_status adopt(oq_resume *resume, json_t *earlier, json_t *identity, bool overwrite, oq_error *err) {
    oq_error difference = {"a later release of omniq"};
    const char *directory = resume->directory.text;
    bool differs = json_integer_value(json_object_get(earlier, "format_version")) > OQ_PROGRESS_VERSION ||
                   oq_name_difference(json_object_get(earlier, "identity"), identity, &difference);
    if (!differs) {
        resume->run = json_incref(earlier);
        return OQ_OK;
    }
    if (!overwrite)
        return OQ_FAIL(err, OQ_ERR_INPUT,
                       "%s holds the finished blocks of an interrupted run with %s; repeat that run's command to "
                       "resume it, or add --overwrite to start afresh",
                       directory, difference.message);
    oq_note(resume->progress, "starting afresh, since the interrupted run had %s", difference.message);
    oq_remove_tree(directory);
    resume->found = 0;
    return OQ_OK;
}

static oq_status find_earlier(oq_resume *resume, const char *directory, json_t *identity, size_t blocks, bool overwrite,
                              oq_error *err) {
    OQ_TRY(oq_path_format(&resume->directory, err, "%s", directory));
    resume->found = oq_count_saved_blocks(directory, blocks);
    json_t *earlier = resume->found ? read_run(directory) : NULL;
    oq_status status = earlier ? adopt(resume, earlier, identity, overwrite, err) : OQ_OK;
    json_decref(earlier);
    return status;
}

oq_status oq_resume_check(const char *directory, json_t *identity, size_t blocks, oq_error *err) {
    oq_resume resume = {0};
    oq_status status = find_earlier(&resume, directory, identity, blocks, false, err);
    oq_resume_close(&resume);
    return status;
}

static oq_status survey(oq_resume *resume, const char *directory, json_t *identity, size_t blocks, bool overwrite,
                        oq_error *err) {
    OQ_TRY(find_earlier(resume, directory, identity, blocks, overwrite, err));
    if (resume->found)
        oq_note(resume->progress, "resuming an interrupted run, which finished %zu of %zu blocks", resume->found,
                blocks);
    if (!resume->run)
        resume->run = json_pack("{s:i, s:O}", "format_version", OQ_PROGRESS_VERSION, "identity", identity);
    return resume->run ? oq_make_directories(directory, err) : OQ_NO_MEMORY(err);
}

oq_status oq_resume_open(oq_resume *resume, const char *directory, json_t *identity, size_t blocks, bool overwrite,
                         oq_error *err) {
    if (oq_team_leads(resume->team))
        OQ_TRY(survey(resume, directory, identity, blocks, overwrite, err));
    OQ_TRY(oq_broadcast(resume->team, 0, &resume->directory, sizeof resume->directory, err));
    OQ_TRY(oq_broadcast_json(resume->team, 0, &resume->run, err));
    if (!oq_is_directory(resume->directory.text))
        return OQ_FAIL(err, OQ_ERR_INPUT, "cannot see %s; put the output on a disk that all nodes share",
                       resume->directory.text);
    return OQ_OK;
}

bool oq_has_progress(const oq_resume *resume) {
    return resume->run && !resume->is_provisional &&
           (resume->found || oq_count_saved_blocks(resume->directory.text, 1));
}

void oq_resume_close(oq_resume *resume) {
    if ((resume->run_is_saved || (resume->run && resume->is_provisional)) && !oq_has_progress(resume))
        oq_remove_tree(resume->directory.text);
    json_decref(resume->run);
    *resume = (oq_resume){0};
}

json_t *oq_resumed_widths(const oq_resume *resume) {
    return json_object_get(resume->run, "widths");
}

static oq_status sum_up(oq_resume *resume, oq_error *err) {
    resume->identity = checksum_of(resume->run);
    return json_object_set_new(resume->run, "crc32", json_integer(resume->identity)) == 0 ? OQ_OK : OQ_NO_MEMORY(err);
}

oq_status oq_resume_set_widths(oq_resume *resume, json_t *widths, oq_error *err) {
    return json_object_set(resume->run, "widths", widths) == 0 ? sum_up(resume, err) : OQ_NO_MEMORY(err);
}

static oq_status save_run(oq_resume *resume, oq_error *err) {
    if (!resume->run_is_saved)
        OQ_TRY(oq_json_replace(resume->directory.text, RUN_NAME, resume->run, err));
    resume->run_is_saved = true;
    return OQ_OK;
}

oq_status oq_resume_confirm(oq_resume *resume, json_t *identity, size_t blocks, oq_error *err) {
    size_t saved = oq_count_saved_blocks(resume->directory.text, blocks);
    if (json_object_set(resume->run, "identity", identity) != 0)
        return OQ_NO_MEMORY(err);
    OQ_TRY(sum_up(resume, err));
    for (size_t index = 0; index < saved; index++)
        OQ_TRY(oq_set_saved_identity(resume->directory.text, index, resume->identity, err));
    if (saved)
        OQ_TRY(save_run(resume, err));
    resume->is_provisional = false;
    return OQ_OK;
}

static oq_block_origin origin_of(const oq_resume *resume, const oq_block *block) {
    return (oq_block_origin){resume->identity, resume->previous, block->graph.index, block->record_bytes};
}

static json_t *examine(oq_resume *resume, const oq_runner *runner) {
    json_t *result;
    oq_block_state state =
        oq_examine_saved_file(resume->directory.text, origin_of(resume, &runner->block), &result, &resume->previous);
    if (state == OQ_BLOCK_DAMAGED || state == OQ_BLOCK_OUTDATED)
        oq_note(resume->progress, "the saved block %zu %s, so it is computed again", runner->index,
                state == OQ_BLOCK_DAMAGED ? "is damaged" : "does not follow from this run");
    return result;
}

oq_status oq_find_finished_block(oq_resume *resume, const oq_runner *runner, json_t **result, oq_error *err) {
    *result = resume->found ? examine(resume, runner) : NULL;
    oq_status status = oq_broadcast_json(resume->team, 0, result, err);
    resume->resumed += *result != NULL;
    return status;
}

oq_status oq_keep_finished_block(oq_resume *resume, const oq_block *block, const void *record, const json_t *result,
                                 oq_error *err) {
    if (!resume->is_provisional)
        OQ_TRY(save_run(resume, err));
    return oq_save_block(resume->directory.text, origin_of(resume, block), record, result, &resume->previous, err);
}
