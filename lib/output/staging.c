#include "lib/output/staging.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/io/inputs.h"
#include "lib/output/swap.h"
#include "lib/output/workspace.h"

struct oq_output {
    oq_path name; /* as the user spelled it */
    oq_target target;
    oq_workspace workspace;
    oq_path staging;
    bool overwrite, beside, owns_progress;
};

/* Two runs may choose different places for their work. Each takes its own first and then tries the other, so at most
 * one goes on. */
static oq_status take_workspace(oq_output *o, oq_error *err) {
    const char *beside = o->target.beside.text, *inside = o->target.inside.text, *other = o->beside ? inside : beside;
    OQ_TRY(oq_workspace_take(&o->workspace, o->beside ? beside : inside, o->name.text, err));
    if (!oq_is_directory(other))
        return OQ_OK;
    oq_workspace rival;
    oq_status status = oq_workspace_take(&rival, other, o->name.text, err);
    if (status == OQ_OK)
        rename(rival.progress.text, o->workspace.progress.text);
    oq_workspace_remove(&rival);
    return status;
}

static oq_status prepare(oq_output *o, oq_error *err) {
    oq_contents contents;
    oq_status status = oq_examine_target(&o->target, o->name.text, o->overwrite, &contents, err);
    json_decref(contents.ours);
    OQ_TRY(status);
    oq_path parent = o->target.path;
    oq_path_up(&parent);
    OQ_TRY(oq_make_directories(parent.text, err));
    o->beside = !oq_is_directory(o->target.path.text) || oq_can_swap_whole(o->target.path.text);
    OQ_TRY(take_workspace(o, err));
    OQ_TRY(oq_path_join(&o->staging, o->workspace.path.text, "new", err));
    return oq_make_directories(o->staging.text, err);
}

oq_status oq_output_begin(const char *output, bool overwrite, oq_output **result, oq_error *err) {
    *result = NULL;
    oq_target target;
    oq_path name;
    OQ_TRY(oq_target_resolve(output, &target, err));
    OQ_TRY(oq_path_format(&name, err, "%s", output));
    oq_output *o = malloc(sizeof *o);
    if (!o)
        return OQ_NO_MEMORY(err);
    *o = (oq_output){.name = name, .target = target, .overwrite = overwrite, .owns_progress = overwrite};
    oq_status status = prepare(o, err);
    if (status == OQ_OK)
        *result = o;
    else
        oq_output_close(o);
    return status;
}

oq_status oq_output_find_progress(const char *output, oq_path *progress, oq_error *err) {
    oq_target target;
    OQ_TRY(oq_target_resolve(output, &target, err));
    const oq_path *workspace = oq_is_directory(target.inside.text) ? &target.inside : &target.beside;
    return oq_path_join(progress, workspace->text, OQ_PROGRESS_NAME, err);
}

const char *oq_output_staging(const oq_output *output) {
    return output->staging.text;
}

const char *oq_output_progress(oq_output *output) {
    output->owns_progress = true;
    return output->workspace.progress.text;
}

/* The work may have taken hours, so a file in its way must not cost it. */
static void set_aside(const oq_output *o, oq_error *err) {
    oq_path place;
    oq_error ignored;
    if (oq_path_format(&place, &ignored, "%s%snew-XXXXXX", o->target.path.text, o->beside ? "." : "/") != OQ_OK ||
        !mkdtemp(place.text))
        return;
    if (rename(o->staging.text, place.text) == 0)
        oq_set_message(err, "%s. The finished output is in %s instead", err->message, place.text);
    else
        rmdir(place.text);
}

static oq_status put_in_place(const oq_output *o, const oq_contents *old, const oq_contents *fresh, oq_error *err) {
    const char *target = o->target.path.text;
    oq_path parent = o->target.path;
    oq_path_up(&parent);
    if (o->target.is_file) {
        OQ_TRY(oq_swap_single_file(o->staging.text, &o->target, o->workspace.path.text, err));
        oq_flush_directory(parent.text);
        return OQ_OK;
    }
    OQ_TRY(oq_check_no_clash(target, old->ours, fresh->ours, err));
    oq_flush_directory(o->staging.text);
    if (o->beside && !old->has_others && oq_swap_whole(o->staging.text, target)) {
        oq_flush_directory(parent.text);
        return OQ_OK;
    }
    OQ_TRY(oq_swap_files(o->staging.text, target, o->workspace.path.text, old->ours, fresh->ours, err));
    oq_flush_directory(target);
    return OQ_OK;
}

oq_status oq_output_commit(oq_output *output, oq_error *err) {
    if (!oq_directory_has(output->staging.text, OQ_REPORT_NAME))
        return OQ_FAIL(err, OQ_ERR_IO, "the new output in %s lacks " OQ_REPORT_NAME, output->staging.text);
    OQ_TRY(oq_inputs_check(err));
    oq_contents old = {0}, fresh;
    oq_status status = oq_list_files(output->staging.text, &fresh, err);
    if (status == OQ_OK) /* again, because much may have changed since the run began */
        status = oq_examine_target(&output->target, output->name.text, output->overwrite, &old, err);
    if (status == OQ_OK)
        status = put_in_place(output, &old, &fresh, err);
    if (status == OQ_ERR_INPUT)
        set_aside(output, err);
    if (status == OQ_OK && output->owns_progress)
        oq_workspace_remove(&output->workspace);
    else if (status == OQ_OK)
        oq_workspace_leave(&output->workspace);
    json_decref(old.ours);
    json_decref(fresh.ours);
    return status;
}

void oq_output_close(oq_output *output) {
    if (!output)
        return;
    oq_workspace_leave(&output->workspace);
    oq_path parent = output->target.path; /* rmdir spares any that hold something, such as a committed output */
    while (oq_path_up(&parent) && strlen(parent.text) > strlen(output->target.existing.text))
        rmdir(parent.text);
    free(output);
}
