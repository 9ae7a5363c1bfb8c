/* The refusals that come before any work. Nothing here writes. */
#include <dirent.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "lib/output/contents.h"
#include "lib/output/staging.h"

oq_status oq_check_apart(const oq_target *target, const char *output, const char *model, oq_error *err) {
    bool inside = oq_lies_within(target->existing.text, model),
         around = !target->is_file && oq_lies_within(model, target->path.text);
    static const char *const relations[2][2] = {{NULL, "contains"}, {"lies inside", "is"}};
    if (!inside && !around)
        return OQ_OK;
    return OQ_FAIL(err, OQ_ERR_INPUT,
                   "the output %s %s the model directory %s, which is only ever read; choose another", output,
                   relations[inside][around], model);
}

static bool would_be_lost(const oq_target *target, const json_t *ours, const char *input) {
    oq_path real, path;
    oq_error ignored;
    if (oq_lies_within(input, target->beside.text) || oq_lies_within(input, target->inside.text))
        return true;
    if (target->is_file)
        return oq_lies_within(input, target->path.text) || oq_lies_within(input, target->report.text);
    if (!realpath(input, real.text) || !oq_lies_within(real.text, target->path.text))
        return false;
    for (size_t i = 0; i < json_array_size(ours); i++)
        if (oq_path_join(&path, target->path.text, json_string_value(json_array_get(ours, i)), &ignored) == OQ_OK &&
            oq_lies_within(real.text, path.text))
            return true;
    return false;
}

static oq_status check_input(const oq_target *target, const json_t *ours, const char *input, oq_error *err) {
    if (!input || !would_be_lost(target, ours, input))
        return OQ_OK;
    return OQ_FAIL(err, OQ_ERR_INPUT, "writing the output %s would replace the input %s; choose another output",
                   target->path.text, input);
}

/* A model directory may be made of links, and those may lead into the output. */
static oq_status check_model_files(const oq_target *target, const json_t *ours, const char *model, oq_error *err) {
    DIR *listing = opendir(model);
    if (!listing) /* a GGUF file, or something for the model's reader to explain */
        return check_input(target, ours, model, err);
    oq_status status = OQ_OK;
    for (const struct dirent *entry = readdir(listing); entry && status == OQ_OK; entry = readdir(listing)) {
        oq_path path;
        status = oq_path_join(&path, model, entry->d_name, err);
        if (status == OQ_OK)
            status = check_input(target, ours, path.text, err);
    }
    closedir(listing);
    return status;
}

oq_status oq_output_check(const char *output, const char *model_directory, const char *const *inputs, size_t n_inputs,
                          bool overwrite, oq_error *err) {
    oq_target target;
    OQ_TRY(oq_target_resolve(output, &target, err));
    if (model_directory)
        OQ_TRY(oq_check_apart(&target, output, model_directory, err));
    oq_contents contents;
    oq_status status = oq_examine_target(&target, output, overwrite, &contents, err);
    if (status == OQ_OK && model_directory)
        status = check_model_files(&target, contents.ours, model_directory, err);
    for (size_t i = 0; i < n_inputs && status == OQ_OK; i++)
        status = check_input(&target, contents.ours, inputs[i], err);
    json_decref(contents.ours);
    return status;
}

static uint64_t bytes_left_in(const char *workspace) {
    oq_contents left = {0};
    oq_error absent;
    uint64_t bytes = 0;
    oq_list_files(workspace, &left, &absent);
    for (size_t i = 0; i < json_array_size(left.ours); i++) {
        oq_path path;
        struct stat info;
        if (oq_path_join(&path, workspace, json_string_value(json_array_get(left.ours, i)), &absent) == OQ_OK &&
            lstat(path.text, &info) == 0)
            bytes += (uint64_t)info.st_blocks * 512;
    }
    json_decref(left.ours);
    return bytes;
}

oq_status oq_output_check_space(const char *output, uint64_t bytes, oq_error *err) {
    oq_target target;
    OQ_TRY(oq_target_resolve(output, &target, err));
    struct statvfs disk;
    if (statvfs(target.existing.text, &disk) != 0 || disk.f_blocks == 0)
        return OQ_OK; /* some network filesystems do not say */
    uint64_t available =
        (uint64_t)disk.f_bavail * disk.f_frsize + bytes_left_in(target.beside.text) + bytes_left_in(target.inside.text);
    if (available >= bytes)
        return OQ_OK;
    bool large = bytes >= 1000000000;
    double unit = large ? 1e9 : 1e6;
    const char *unit_name = large ? "GB" : "MB";
    return OQ_FAIL(err, OQ_ERR_INPUT,
                   "the output %s needs %.2f %s, but only %.2f %s are free in %s; make room or choose another disk",
                   output, (double)bytes / unit, unit_name, (double)available / unit, unit_name, target.existing.text);
}
