#include "lib/text/chat_templates.h"

#include <ctype.h>
#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>

#include "lib/io/bounds.h"
#include "lib/io/unicode.h"
#include "lib/text/json_fields.h"
#include "lib/text/tokenizer_parts.h"

#define KEY "tokenizer.chat_template"
#define DEFAULT OQ_SPAN("default")

/* Any but the default one gets a key of its own, and its name goes into a list. */
static oq_status add_template(json_t *metadata, oq_span name, oq_span text, oq_error *err) {
    oq_path key = {KEY};
    if (!oq_span_equal(name, DEFAULT)) {
        OQ_TRY(oq_path_format(&key, err, KEY ".%.*s", (int)name.size, name.data));
        char *plain = key.text + sizeof KEY;
        for (char *c = plain; *c; c++)
            if (!isascii(*c) || !isalnum((uint8_t)*c))
                *c = '_';
        if (!field(metadata, KEY "s"))
            json_object_set_new(metadata, KEY "s", json_array());
        if (!field(metadata, key.text) && json_array_append_new(field(metadata, KEY "s"), json_string(plain)) != 0)
            return OQ_NO_MEMORY(err);
    }
    return json_object_set_new(metadata, key.text, json_stringn(text.data, text.size)) == 0 ? OQ_OK : OQ_NO_MEMORY(err);
}

static oq_status add_file(const char *directory, const char *file_name, oq_span name, json_t *metadata, oq_error *err) {
    oq_path path;
    oq_mapped_file file;
    char *text;
    size_t length;
    OQ_TRY(oq_path_join(&path, directory, file_name, err));
    OQ_TRY(oq_map_description(path.text, &file, err));
    oq_status status = oq_decode_text(file.data, file.size, path.text, &text, &length, err);
    oq_unmap_file(&file);
    OQ_TRY(status);
    size_t kept = 0; /* Python reads CRLF as LF, and a checkout on Windows may have it */
    for (size_t i = 0; i < length; i++)
        if (text[i] != '\r' || text[i + 1] != '\n')
            text[kept++] = text[i];
    status = add_template(metadata, name, (oq_span){text, kept}, err);
    free(text);
    return status;
}

static oq_status add_jinja_files(const char *directory, json_t *metadata, oq_error *err) {
    if (oq_directory_has(directory, "chat_template.jinja"))
        OQ_TRY(add_file(directory, "chat_template.jinja", DEFAULT, metadata, err));
    oq_path folder;
    OQ_TRY(oq_path_join(&folder, directory, "additional_chat_templates", err));
    struct dirent **entries = NULL;
    int count = scandir(folder.text, &entries, NULL, alphasort);
    oq_status status = OQ_OK;
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        if (status == OQ_OK && fnmatch("?*.jinja", name, FNM_PERIOD) == 0)
            status = add_file(folder.text, name, (oq_span){name, strlen(name) - strlen(".jinja")}, metadata, err);
        free(entries[i]);
    }
    free(entries);
    return status;
}

static oq_status add_listed(const json_t *templates, json_t *metadata, oq_error *err) {
    if (json_is_string(templates))
        return add_template(metadata, DEFAULT, span_of(templates), err);
    if (templates && !json_is_array(templates))
        return refuse_field("chat_template", "a string or a list", err);
    for (size_t i = 0; i < json_array_size(templates); i++) {
        oq_span name, text;
        OQ_TRY(read_string(json_array_get(templates, i), "name", &name, err));
        OQ_TRY(read_string(json_array_get(templates, i), "template", &text, err));
        OQ_TRY(add_template(metadata, name, text, err));
    }
    return OQ_OK;
}

static oq_status add_from_json(const char *directory, const char *name, json_t *metadata, oq_error *err) {
    if (field(metadata, KEY) || field(metadata, KEY "s"))
        return OQ_OK;
    oq_path path;
    json_t *file = NULL;
    OQ_TRY(oq_path_join(&path, directory, name, err));
    OQ_TRY(oq_json_read_if_present(directory, name, &file, err));
    oq_status status = add_listed(field(file, "chat_template"), metadata, err);
    json_decref(file);
    return oq_blame_file(path.text, status, err);
}

oq_status oq_describe_chat_templates(const char *directory, json_t *metadata, oq_error *err) {
    OQ_TRY(add_jinja_files(directory, metadata, err));
    OQ_TRY(add_from_json(directory, "tokenizer_config.json", metadata, err));
    return add_from_json(directory, "chat_template.json", metadata, err);
}
