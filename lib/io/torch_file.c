#include "lib/io/torch_file.h"

#include <stdlib.h>
#include <zlib.h>

#include "lib/io/bounds.h"
#include "lib/io/pickle.h"
#include "lib/io/strided.h"
#include "lib/io/unicode.h"
#include "lib/io/zip.h"

#define DAMAGED "; the file is damaged, so download it again"

enum {
    /* Views may repeat a file's data, but not so often that a small file could fill a disk. */
    MOST_REPEATS = 16,
    FREE_BYTES = 1 << 20,
};

typedef oq_pickle_value value;

typedef struct {
    char text[OQ_LONGEST_TENSOR_NAME + 1];
} name_text;

typedef struct {
    oq_shard *shard;
    oq_pickle pickle;    /* of the state_dict */
    json_t *storages;    /* key: [offset in the file, bytes] */
    oq_strides *strides; /* for each of the shard's tensors */
    size_t viewed_bytes;
    oq_error *err;
} reader;

/* ---- What the pickle may hold ---- */

typedef enum { ORDERED_DICT, TENSOR, PARAMETER, STORAGE_TYPE } role;

static const struct {
    const char *name;
    role role;
    const char *dtype;
} globals[] = {
    {"collections.OrderedDict", ORDERED_DICT, NULL},
    {"torch._utils._rebuild_tensor", TENSOR, NULL},
    {"torch._utils._rebuild_tensor_v2", TENSOR, NULL},
    {"torch._utils._rebuild_parameter", PARAMETER, NULL},
    {"torch._utils._rebuild_parameter_with_state", PARAMETER, NULL},
    {"torch.FloatStorage", STORAGE_TYPE, "F32"},
    {"torch.HalfStorage", STORAGE_TYPE, "F16"},
    {"torch.BFloat16Storage", STORAGE_TYPE, "BF16"},
    {"torch.DoubleStorage", STORAGE_TYPE, "F64"},
    {"torch.LongStorage", STORAGE_TYPE, "I64"},
    {"torch.IntStorage", STORAGE_TYPE, "I32"},
    {"torch.ShortStorage", STORAGE_TYPE, "I16"},
    {"torch.CharStorage", STORAGE_TYPE, "I8"},
    {"torch.ByteStorage", STORAGE_TYPE, "U8"},
    {"torch.BoolStorage", STORAGE_TYPE, "BOOL"},
};

static int find_global(const char *name) {
    for (size_t i = 0; i < OQ_COUNT(globals); i++)
        if (strcmp(name, globals[i].name) == 0)
            return (int)i;
    return -1;
}

static bool is_call(const value *v, role called) {
    return oq_pickle_is(v, OQ_PICKLE_CALL) && globals[v->integer].role == called;
}

static bool spells(const void *bytes, size_t length, const char *text) {
    return length == strlen(text) && memcmp(bytes, text, length) == 0;
}

static bool is_text(const value *v, const char *text) {
    return oq_pickle_is(v, OQ_PICKLE_TEXT) && spells(v->bytes, v->length, text);
}

/* False for what is unfit to be a JSON key or part of a message. */
static bool copy_name(const void *bytes, size_t length, name_text *name) {
    if (length > OQ_LONGEST_TENSOR_NAME)
        return false;
    memcpy(name->text, bytes, length);
    name->text[length] = '\0';
    for (size_t i = 0; i < length; i++)
        if ((uint8_t)name->text[i] < ' ')
            return false;
    return oq_valid_utf8_prefix(name->text, length) == length;
}

static bool read_name(const value *v, name_text *name) {
    return oq_pickle_is(v, OQ_PICKLE_TEXT) && copy_name(v->bytes, v->length, name);
}

static bool read_size(const value *v, size_t *size) {
    if (!oq_pickle_is(v, OQ_PICKLE_INTEGER) || v->integer < 0)
        return false;
    *size = (size_t)v->integer;
    return true;
}

static bool read_sizes(const value *tuple, size_t *sizes, size_t *count) {
    if (!oq_pickle_is(tuple, OQ_PICKLE_TUPLE) || tuple->items.count > OQ_MAX_RANK)
        return false;
    for (*count = 0; *count < tuple->items.count; ++*count)
        if (!read_size(oq_pickle_item(tuple, *count), &sizes[*count]))
            return false;
    return true;
}

typedef struct {
    name_text key;
    const char *dtype;
    size_t element_bytes, count;
} storage;

/* Its id is ("storage", type, key, device, count), to which the legacy form adds None. */
static bool read_storage(const value *persistent, storage *s) {
    const value *id = oq_pickle_is(persistent, OQ_PICKLE_PERSISTENT) ? persistent->inner : NULL;
    const value *type = oq_pickle_item(id, 1), *view = oq_pickle_item(id, 5);
    if (!oq_pickle_is(id, OQ_PICKLE_TUPLE) || !is_text(oq_pickle_item(id, 0), "storage") ||
        !oq_pickle_is(type, OQ_PICKLE_GLOBAL) || globals[type->integer].role != STORAGE_TYPE ||
        (view && view->kind != OQ_PICKLE_NONE))
        return false;
    s->dtype = globals[type->integer].dtype;
    s->element_bytes = oq_dtype_bits(s->dtype) / 8;
    return read_name(oq_pickle_item(id, 2), &s->key) && read_size(oq_pickle_item(id, 4), &s->count) &&
           s->count <= SIZE_MAX / s->element_bytes;
}

/* ---- Where the pickle and the storages lie ---- */

static oq_status add_storage(reader *r, const char *key, const uint8_t *data, size_t bytes) {
    if (json_object_get(r->storages, key))
        return OQ_FAIL(r->err, OQ_ERR_INPUT, "%s holds storage %s twice" DAMAGED, r->shard->path, key);
    json_t *place = json_pack("[II]", (json_int_t)(data - r->shard->mapping.data), (json_int_t)bytes);
    return json_object_set_new(r->storages, key, place) == 0 ? OQ_OK : OQ_NO_MEMORY(r->err);
}

static oq_status refuse_big_endian(const reader *r) {
    return OQ_FAIL(r->err, OQ_ERR_UNSUPPORTED,
                   "%s was written on a big-endian machine; load it in transformers and call save_pretrained",
                   r->shard->path);
}

/* Everything lies in the first entry's folder: data.pkl, perhaps byteorder, and data/KEY for each storage. */
static oq_status read_zip_entries(reader *r, const oq_zip_entry *entries, size_t count) {
    const char *path = r->shard->path, *slash = memchr(entries->name, '/', entries->name_length);
    size_t folder = slash ? (size_t)(slash - entries->name) + 1 : 0;
    const oq_zip_entry *pickle = NULL;
    for (const oq_zip_entry *entry = entries; entry < entries + count; entry++) {
        name_text name;
        if (entry->name_length < folder || memcmp(entry->name, entries->name, folder) != 0 ||
            !copy_name(entry->name + folder, entry->name_length - folder, &name))
            continue;
        if (strcmp(name.text, "data.pkl") == 0)
            pickle = entry;
        else if (strcmp(name.text, "byteorder") == 0 && !spells(entry->data, entry->size, "little"))
            return refuse_big_endian(r);
        else if (strncmp(name.text, "data/", strlen("data/")) == 0)
            OQ_TRY(add_storage(r, name.text + strlen("data/"), entry->data, entry->size));
    }
    if (!pickle)
        return OQ_FAIL(r->err, OQ_ERR_INPUT, "%s is a zip archive without data.pkl, so torch.save did not write it",
                       path);
    /* PyTorch can be told to leave checksums out. */
    if (pickle->crc32 && pickle->crc32 != crc32_z(0, pickle->data, pickle->size))
        return OQ_FAIL(r->err, OQ_ERR_INPUT, "%s: data.pkl has the wrong checksum" DAMAGED, path);
    return oq_pickle_read(&r->pickle, pickle->data, pickle->size, find_global, path, r->err);
}

static oq_status read_zip(reader *r) {
    oq_zip_entry *entries;
    size_t count;
    oq_status status = oq_zip_list(&r->shard->mapping, r->shard->path, &entries, &count, r->err);
    if (status == OQ_OK)
        status = read_zip_entries(r, entries, count);
    free(entries);
    return status;
}

static oq_status refuse_other_file(const reader *r) {
    return OQ_FAIL(r->err, OQ_ERR_INPUT,
                   "%s is not a file that torch.save wrote with a pickle protocol of 2 or more; download it again",
                   r->shard->path);
}

/* Replaces `pickle` by the one at `offset`, and moves past it. */
static oq_status next_pickle(const reader *r, size_t *offset, oq_pickle *pickle) {
    const oq_mapped_file *file = &r->shard->mapping;
    oq_pickle_free(pickle);
    OQ_TRY(oq_pickle_read(pickle, file->data + *offset, file->size - *offset, find_global, r->shard->path, r->err));
    *offset += pickle->length;
    return OQ_OK;
}

/* Three pickles: a magic number, a version, and facts about the writer's system. */
static oq_status read_legacy_preamble(const reader *r, size_t *offset, oq_pickle *pickle) {
    static const char magic[] = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
    const int64_t version = 1001;
    OQ_TRY(next_pickle(r, offset, pickle));
    if (pickle->root->kind != OQ_PICKLE_BIG_INTEGER || !spells(pickle->root->bytes, pickle->root->length, magic))
        return refuse_other_file(r);
    OQ_TRY(next_pickle(r, offset, pickle));
    if (pickle->root->kind != OQ_PICKLE_INTEGER || pickle->root->integer != version)
        return refuse_other_file(r);
    OQ_TRY(next_pickle(r, offset, pickle));
    const oq_pickle_items *facts = &pickle->root->items;
    for (size_t i = 0; i + 1 < facts->count; i += 2)
        if (is_text(facts->at[i], "little_endian") && !facts->at[i + 1]->integer)
            return refuse_big_endian(r);
    return OQ_OK;
}

/* Each storage is a count and that many elements, in the order of `keys`. Only the pickle knows an element's size. */
static oq_status read_legacy_storages(reader *r, const value *keys, size_t offset, json_t *element_sizes) {
    const oq_mapped_file *file = &r->shard->mapping;
    storage s;
    for (size_t i = 0; i < r->pickle.values.count; i++)
        if (read_storage(r->pickle.values.at[i], &s) &&
            json_object_set_new(element_sizes, s.key.text, json_integer((json_int_t)s.element_bytes)) != 0)
            return OQ_NO_MEMORY(r->err);
    for (size_t i = 0; i < keys->items.count; i++) {
        name_text key;
        const json_t *size = read_name(keys->items.at[i], &key) ? json_object_get(element_sizes, key.text) : NULL;
        size_t element_bytes = (size_t)json_integer_value(size), left = file->size - offset;
        if (!element_bytes)
            return OQ_FAIL(r->err, OQ_ERR_INPUT, "%s lists a storage that its pickle does not describe" DAMAGED,
                           r->shard->path);
        uint64_t count = 0;
        memcpy(&count, file->data + offset, left < sizeof count ? left : sizeof count);
        if (left < sizeof count || count > (left - sizeof count) / element_bytes)
            return OQ_FAIL(r->err, OQ_ERR_INPUT, "%s is truncated within storage %s; download it again", r->shard->path,
                           key.text);
        OQ_TRY(add_storage(r, key.text, file->data + offset + sizeof count, count * element_bytes));
        offset += sizeof count + count * element_bytes;
    }
    return OQ_OK;
}

static oq_status read_legacy(reader *r) {
    size_t offset = 0;
    oq_pickle other = {0};
    json_t *element_sizes = json_object();
    oq_status status = read_legacy_preamble(r, &offset, &other);
    if (status == OQ_OK)
        status = next_pickle(r, &offset, &r->pickle);
    if (status == OQ_OK)
        status = next_pickle(r, &offset, &other);
    if (status == OQ_OK)
        status = read_legacy_storages(r, other.root, offset, element_sizes);
    json_decref(element_sizes);
    oq_pickle_free(&other);
    return status;
}

static oq_status read_container(reader *r) {
    const oq_mapped_file *file = &r->shard->mapping;
    if (file->size < 10)
        return OQ_FAIL(r->err, OQ_ERR_INPUT, "%s is truncated: it has only %zu bytes; download it again",
                       r->shard->path, file->size);
    if (memcmp(file->data + 4, "\0\0\0\0{", 5) == 0)
        return OQ_FAIL(r->err, OQ_ERR_INPUT,
                       "%s is a safetensors file; give it the ending .safetensors, as in model.safetensors",
                       r->shard->path);
    if (oq_is_zip(file))
        return read_zip(r);
    bool starts_like_pickle = file->data[0] == 0x80 || file->data[0] == 'c'; /* with a protocol or a global */
    return starts_like_pickle ? read_legacy(r) : refuse_other_file(r);
}

/* ---- The tensors ---- */

/* The arguments are (storage, offset, sizes, strides, requires_grad, hooks), then any flags such as lazy negation. */
static oq_status read_tensor(reader *r, const value *arguments, oq_tensor *tensor, oq_strides *strides) {
    storage s;
    size_t offset, n_strides;
    if (!read_storage(oq_pickle_item(arguments, 0), &s) || !read_size(oq_pickle_item(arguments, 1), &offset) ||
        !read_sizes(oq_pickle_item(arguments, 2), tensor->shape.sizes, &tensor->shape.rank) ||
        !read_sizes(oq_pickle_item(arguments, 3), strides->elements, &n_strides) || n_strides != tensor->shape.rank)
        return OQ_FAIL(r->err, OQ_ERR_INPUT, "%s: tensor %s has no valid storage, shape and strides" DAMAGED,
                       tensor->file, tensor->name);
    if (oq_pickle_item(oq_pickle_item(arguments, 6), 0))
        return OQ_FAIL(r->err, OQ_ERR_UNSUPPORTED, "%s: tensor %s is a negated or conjugated view; save a clone of it",
                       tensor->file, tensor->name);
    const json_t *place = json_object_get(r->storages, s.key.text);
    if (!place || (size_t)json_integer_value(json_array_get(place, 1)) != s.count * s.element_bytes)
        return OQ_FAIL(r->err, OQ_ERR_INPUT, "%s: storage %s, which holds tensor %s, %s" DAMAGED, tensor->file,
                       s.key.text, tensor->name, place ? "has the wrong size" : "is missing");
    size_t span = oq_strided_span(tensor->shape, strides);
    if (span && (offset > s.count || span > s.count - offset))
        return OQ_FAIL(r->err, OQ_ERR_INPUT, "%s: tensor %s reaches outside its storage" DAMAGED, tensor->file,
                       tensor->name);
    tensor->dtype = s.dtype;
    tensor->data =
        r->shard->mapping.data + json_integer_value(json_array_get(place, 0)) + (span ? offset : 0) * s.element_bytes;
    tensor->bytes = s.element_bytes;
    bool overflows = false;
    for (size_t i = 0; i < tensor->shape.rank; i++)
        overflows |= __builtin_mul_overflow(tensor->bytes, tensor->shape.sizes[i], &tensor->bytes);
    if (overflows || tensor->bytes > MOST_REPEATS * r->shard->mapping.size + FREE_BYTES - r->viewed_bytes)
        return OQ_FAIL(r->err, OQ_ERR_UNSUPPORTED,
                       "%s: with tensor %s of shape %s, its tensors repeat its data more than %d times; "
                       "save clones of them",
                       tensor->file, tensor->name, oq_shape_format(tensor->shape).text, MOST_REPEATS);
    r->viewed_bytes += tensor->bytes;
    return OQ_OK;
}

static oq_status add_tensor(reader *r, const value *key, const value *entry) {
    oq_shard *shard = r->shard;
    name_text name;
    if (!read_name(key, &name))
        return OQ_FAIL(r->err, OQ_ERR_INPUT, "%s: a key of its dictionary is not a tensor's name", shard->path);
    if (is_call(entry, PARAMETER) && !entry->has_state && !entry->items.count)
        entry = oq_pickle_item(entry->inner, 0);
    if (!is_call(entry, TENSOR) || entry->has_state || entry->items.count)
        return OQ_FAIL(r->err, OQ_ERR_INPUT,
                       "%s: its entry \"%s\" is not a plain tensor; save the model's state_dict alone", shard->path,
                       name.text);
    if (json_object_get(shard->header, name.text))
        return OQ_FAIL(r->err, OQ_ERR_INPUT, "%s holds tensor %s twice" DAMAGED, shard->path, name.text);
    if (json_object_set_new(shard->header, name.text, json_null()) != 0)
        return OQ_NO_MEMORY(r->err);
    size_t i = shard->count++;
    shard->tensors[i] =
        (oq_tensor){.name = json_object_iter_key(json_object_iter_at(shard->header, name.text)), .file = shard->path};
    return read_tensor(r, entry->inner, &shard->tensors[i], &r->strides[i]);
}

static oq_status read_state_dict(reader *r) {
    oq_shard *shard = r->shard;
    const value *root = r->pickle.root;
    if (root->kind != OQ_PICKLE_DICT && !is_call(root, ORDERED_DICT))
        return OQ_FAIL(r->err, OQ_ERR_INPUT, "%s holds no dictionary of tensors; save the model's state_dict",
                       shard->path);
    const value *pairs = oq_pickle_item(root->inner, 0); /* how Python 2 fills an OrderedDict */
    size_t n_pairs = pairs ? pairs->items.count : 0, count = n_pairs + root->items.count / 2;
    if (count > OQ_MOST_TENSORS)
        return OQ_FAIL(r->err, OQ_ERR_UNSUPPORTED, "%s has %zu tensors, and omniq reads at most %d", shard->path, count,
                       OQ_MOST_TENSORS);
    shard->header = json_object();
    shard->tensors = calloc(count + 1, sizeof *shard->tensors);
    r->strides = calloc(count + 1, sizeof *r->strides);
    if (!shard->header || !shard->tensors || !r->strides)
        return OQ_NO_MEMORY(r->err);
    for (size_t i = 0; i < n_pairs; i++)
        OQ_TRY(add_tensor(r, oq_pickle_item(pairs->items.at[i], 0), oq_pickle_item(pairs->items.at[i], 1)));
    for (size_t i = 0; i < root->items.count; i += 2)
        OQ_TRY(add_tensor(r, oq_pickle_item(root, i), oq_pickle_item(root, i + 1)));
    return oq_make_row_major(shard->tensors, r->strides, shard->count, &shard->copies, r->err);
}

oq_status oq_torch_file_read(oq_shard *shard, oq_error *err) {
    reader r = {.shard = shard, .storages = json_object(), .err = err};
    oq_status status = r.storages ? read_container(&r) : OQ_NO_MEMORY(err);
    if (status == OQ_OK)
        status = read_state_dict(&r);
    oq_release_pages(shard->mapping.data, shard->mapping.size); /* headers are scattered all through the file */
    free(r.strides);
    json_decref(r.storages);
    oq_pickle_free(&r.pickle);
    return status;
}
