#include "lib/hub/side_files.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "lib/hub/public_config.h"
#include "lib/io/files.h"
#include "lib/io/json.h"
#include "lib/io/unicode.h"
#include "lib/notify.h"

/* ---- Which files travel. They are published, so every word of a licence's name must be a known one ---- */

#define SEPARATORS " ._-"

/* Each list has a space after every word. A name needs one of the first. */
static const char subjects[] = "license licence licenses licences unlicense notice notices copying copyright policy "
                               "terms eula thirdpartynotices ";
static const char qualifiers[] =
    "a and for of the v acceptable agreement code commercial community conditions data legal lesser model models non "
    "noncommercial open party prohibited public research responsible source third thirdparty usage use weight weights "
    /* licences */
    "afl agpl apache bsd by cc clause creativeml gpl lgpl m mit mnpl mpl mrl nc nd openmdw openrail rail sa "
    /* those that name a licence after themselves or their model */
    "ai apple baichuan bigcode bigscience bloom chatglm codellama cohere databricks dbrx deepseek exaone falcon gemma "
    "glm google hunyuan ibm internlm kimi llama llm meta microsoft minicpm mistral nemotron nvidia olmo openai opt "
    "phi qianwen qwen skywork stability stablelm tencent tii tongyi vicuna yi ";
static const char document_types[] = "txt md markdown rst pdf html docx ";

static bool is_among(const char *list, const char *word, size_t length) {
    for (; *list; list = strchr(list, ' ') + 1)
        if (strncasecmp(list, word, length) == 0 && list[length] == ' ')
            return true;
    return false;
}

/* As in llama3 and Apache-2.0. A longer number is a date or somebody's account. */
static size_t without_version(const char *word, size_t length) {
    for (int digits = 0; digits < 2 && length && isdigit((unsigned char)word[length - 1]); digits++)
        length--;
    return length;
}

bool oq_is_legal_name(const char *name) {
    const char *dot = strrchr(name, '.'), *end = name + strlen(name);
    if (dot && is_among(document_types, dot + 1, strlen(dot + 1)))
        end = dot;
    bool has_subject = false;
    for (const char *word = name; word < end; word += strcspn(word, SEPARATORS) + 1) {
        size_t length = without_version(word, strcspn(word, SEPARATORS));
        if (is_among(subjects, word, length))
            has_subject = true;
        else if (length && !is_among(qualifiers, word, length))
            return false;
    }
    bool other_policy = strcasestr(name, "policy") && !strcasestr(name, "use") && !strcasestr(name, "usage");
    bool activation_code =
        strstr(name, "code") && !strstr(name, "bigcode") && !strstr(name, "codellama"); /* not CODE */
    bool contract = strcasestr(name, "commercial") && !strcasestr(name, "non");
    return has_subject && !contract && !other_policy && !activation_code && *name != '.';
}

/* Whether a person might take the name for that of a licence or a notice. */
static bool resembles_legal_name(const char *name) {
    return fnmatch("*licen[sc]e*", name, FNM_CASEFOLD | FNM_PERIOD) == 0 ||
           fnmatch("*notice*", name, FNM_CASEFOLD | FNM_PERIOD) == 0 || oq_is_legal_name(name);
}

#define TEMPLATE_FOLDER "additional_chat_templates"

static const char *const model_files[] = {
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "generation_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.jinja",
    (TEMPLATE_FOLDER "/*.jinja"),
};

static bool is_model_file(const char *name) {
    for (size_t i = 0; i < OQ_COUNT(model_files); i++)
        if (fnmatch(model_files[i], name, FNM_PATHNAME | FNM_PERIOD) == 0)
            return true;
    return false;
}

bool oq_is_side_file(const char *name) {
    size_t length = strlen(name);
    return oq_valid_utf8_prefix(name, length) == length && (is_model_file(name) || oq_is_legal_name(name));
}

/* ---- Where links may lead ---- */

/* The hub's cache, git-annex and DVC keep a file under its hash. In the first, a mirror's tag may stand for that. */
static bool is_stored_content(const char *target) {
    enum { SHORTEST_HASH = 30 };
    for (const char *at = basename(target); *at; at++)
        if (strspn(at, "0123456789abcdef") >= SHORTEST_HASH)
            return true;
    return fnmatch("*/models--*/blobs/*", target, 0) == 0;
}

/* Any secret may be a .json or a .txt, so those must also keep their name, as in tokenizer_v2.json. */
static bool is_named_alike(const char *name, const char *target_name) {
    if (!is_model_file(name))
        return oq_is_legal_name(target_name);
    const char *type = strrchr(name, '.'), *target_type = strrchr(target_name, '.');
    if (!target_type || strcmp(type, target_type) != 0)
        return false;
    return (strcmp(type, ".json") != 0 && strcmp(type, ".txt") != 0) ||
           memmem(target_name, strlen(target_name), name, (size_t)(type - name));
}

/* On failure the message is a clause that says what is wrong with the link. */
static oq_status check_link(const char *path, const char *name, oq_error *err) {
    struct stat info;
    if (lstat(path, &info) != 0 || !S_ISLNK(info.st_mode))
        return OQ_OK;
    char *target = realpath(path, NULL);
    if (!target)
        return OQ_FAIL(err, OQ_ERR_INPUT, "is a dangling link (%s)", strerror(errno));
    bool fits = oq_is_directory(target) || is_stored_content(target) || is_named_alike(name, basename(target));
    free(target);
    return fits ? OQ_OK : OQ_FAIL(err, OQ_ERR_INPUT, "is a link to a file of another name, which may be private");
}

/* ---- The list ---- */

static oq_status insert_sorted(json_t *names, const char *name, oq_error *err) {
    size_t at = 0;
    while (at < json_array_size(names) && strcmp(json_string_value(json_array_get(names, at)), name) < 0)
        at++;
    return json_array_insert_new(names, at, json_string(name)) == 0 ? OQ_OK : OQ_NO_MEMORY(err);
}

typedef struct {
    const char *model_directory;
    const oq_progress *progress;
    json_t *names;
} listing;

static oq_status consider(void *context, const char *name, oq_error *err) {
    const listing *l = context;
    oq_path path;
    OQ_TRY(oq_path_join(&path, l->model_directory, name, err));
    if (!oq_is_side_file(name)) {
        if (resembles_legal_name(name) && oq_is_file(path.text)) /* no remark, or the report would hold the name */
            oq_note(l->progress, "%s is not copied; if it is the model's licence, name it LICENSE or NOTICE", name);
        return OQ_OK;
    }
    if (check_link(path.text, name, err) == OQ_OK)
        return oq_is_file(path.text) ? insert_sorted(l->names, name, err) : OQ_OK;
    if (is_model_file(name))
        return OQ_FAIL(err, OQ_ERR_INPUT, "%s %s; put the file itself there, or remove the link", path.text,
                       err->message);
    oq_note(l->progress, "note: %s %s, so it is not copied", name, err->message);
    return OQ_OK;
}

static oq_status add_all(const char *model_directory, const oq_progress *progress, json_t *names, oq_error *err) {
    listing l = {model_directory, progress, names};
    oq_path templates;
    struct stat info;
    OQ_TRY(names ? oq_each_entry(model_directory, "", consider, &l, err) : OQ_NO_MEMORY(err));
    OQ_TRY(oq_path_join(&templates, model_directory, TEMPLATE_FOLDER, err));
    if (lstat(templates.text, &info) != 0 || oq_is_file(templates.text))
        return OQ_OK;
    return oq_each_entry(model_directory, TEMPLATE_FOLDER "/", consider, &l, err);
}

oq_status oq_list_side_files(const char *model_directory, json_t **names, oq_error *err) {
    *names = json_array();
    oq_status status = add_all(model_directory, NULL, *names, err);
    *names = oq_json_unless(status != OQ_OK, *names);
    return status;
}

oq_status oq_check_side_files(const char *model, const oq_progress *progress, oq_error *err) {
    if (!oq_is_directory(model))
        return OQ_OK;
    json_t *names = json_array();
    oq_status status = add_all(model, progress, names, err);
    json_decref(names);
    return status;
}

/* ---- The copy, which is likely to be published ---- */

/* A hub name has one slash at most, and starts with neither that nor a dot. */
static bool records_a_path(const char *key, const char *value) {
    if (!value)
        return false;
    if (fnmatch("*_file", key, 0) == 0)
        return strpbrk(value, "/\\") != NULL;
    return fnmatch("*name_or_path", key, 0) == 0 &&
           (strspn(value, "/.~") || strchr(value, '\\') || strchr(value, '/') != strrchr(value, '/'));
}

/* transformers 4 saved where it had loaded a tokenizer from, and does without that. Leaves `text` NULL if the file is
 * to be copied as it is. */
static oq_status public_text(const char *path, oq_mapped_file file, char **text, oq_error *err) {
    json_t *config, *value;
    *text = NULL;
    if (fnmatch("*_config.json", path, 0) != 0 || !file.size ||
        oq_json_parse(file.data, file.size, path, &config, err) != OQ_OK)
        return OQ_OK;
    json_t *original = json_deep_copy(config);
    const char *key;
    void *next;
    json_object_foreach_safe(config, next, key, value) {
        if (records_a_path(key, json_string_value(value)))
            json_object_del(config, key);
    }
    oq_make_config_public(config, path);
    bool changed = !json_equal(config, original);
    *text = changed ? oq_json_format(config) : NULL;
    json_decref(config);
    json_decref(original);
    return changed && !*text ? OQ_NO_MEMORY(err) : OQ_OK;
}

/* What the original allows its group goes only to that group. Under an access list those bits are not the group's. */
static bool narrow_group(int fd, const char *from, const struct stat *original) {
    struct stat copy;
    if (fstat(fd, &copy) != 0)
        return false;
    if (copy.st_gid == original->st_gid && getxattr(from, "system.posix_acl_access", NULL, 0) <= 0)
        return true;
    mode_t excess = copy.st_mode & S_IRWXG & ~((original->st_mode & S_IRWXO) << 3);
    /* A filesystem without modes refuses the change, and has nothing to narrow. */
    return !excess || fchmod(fd, copy.st_mode & ACCESSPERMS & ~excess) == 0 || errno == EPERM || errno == ENOTSUP;
}

static oq_status write_like(const char *from, const char *to, const void *data, size_t size, oq_error *err) {
    struct stat original;
    if (stat(from, &original) != 0)
        return OQ_FAIL(err, OQ_ERR_INPUT, "cannot read %s: %s", from, strerror(errno));
    unlink(to); /* a file that is already there would keep its mode */
    int fd = (int)TEMP_FAILURE_RETRY(open(to, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, original.st_mode & DEFFILEMODE));
    oq_status status = fd >= 0 && narrow_group(fd, from, &original)
                           ? oq_write_at(fd, data, size, 0, to, err)
                           : OQ_FAIL(err, OQ_ERR_IO, "cannot create %s: %s", to, strerror(errno));
    if (status == OQ_OK)
        return oq_close_written(fd, to, err);
    if (fd >= 0)
        close(fd);
    return status;
}

oq_status oq_copy_side_file(const char *from, const char *to, oq_error *err) {
    oq_mapped_file file;
    char *text;
    OQ_TRY(oq_map_file(from, &file, err));
    oq_status status = public_text(from, file, &text, err);
    if (status == OQ_OK)
        status = text ? write_like(from, to, text, strlen(text), err) : write_like(from, to, file.data, file.size, err);
    free(text);
    oq_unmap_file(&file);
    return status;
}
