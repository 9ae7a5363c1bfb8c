/* Uses what a parser accepted as its callers would, and checks what it promises them. */
#include <stdlib.h>

#include "lib/corpus/document.h"
#include "lib/corpus/source.h"
#include "lib/io/tensor_set.h"
#include "lib/io/unicode.h"
#include "lib/tokenizer/to_gguf.h"
#include "lib/tokenizer/tokenizer.h"
#include "tests/fuzz/fuzz.h"

#define HERE ((oq_tokenizer_source){.path = "."})

static bool lies_in(const oq_tensor *tensor, oq_mapped_file file) {
    uintptr_t offset = (uintptr_t)tensor->data - (uintptr_t)file.data;
    return offset <= file.size && tensor->bytes <= file.size - offset;
}

void fuzz_check_shard(const oq_shard *shard) {
    for (size_t i = 0; i < shard->count; i++) {
        const oq_tensor *tensor = &shard->tensors[i];
        fuzz_require(tensor->bytes == oq_row_bytes(tensor->dtype, oq_shape_count(tensor->shape)));
        fuzz_require(lies_in(tensor, shard->mapping) || lies_in(tensor, shard->copies));
    }
}

oq_status fuzz_open_weights(const char *name, oq_span contents, oq_error *err) {
    fuzz_write(name, contents);
    oq_tensor_set set = {0};
    oq_status status = oq_tensor_set_open_directory(&set, ".", err);
    for (size_t i = 0; i < set.n_shards; i++) {
        fuzz_require(!strstr(set.shards[i].path, "/../"));
        if (status == OQ_OK)
            fuzz_check_shard(&set.shards[i]);
    }
    for (size_t i = 0; status == OQ_OK && i < set.count; i++)
        fuzz_require(oq_tensor_set_find(&set, set.tensors[i].name) == &set.tensors[i]);
    oq_tensor_set_free(&set);
    return status;
}

static oq_status encode(oq_tokenizer *tokenizer, oq_span text, oq_error *err) {
    int32_t *ids;
    size_t count;
    OQ_TRY(oq_tokenizer_encode(tokenizer, text.data, text.size, &ids, &count, err));
    for (size_t i = 0; i < count; i++)
        fuzz_require(ids[i] >= 0);
    free(ids);
    return OQ_OK;
}

oq_status fuzz_use_tokenizer(oq_span text, oq_error *err) {
    enum { EMBEDDING_ROWS = 48 };
    oq_tokenizer *tokenizer;
    OQ_TRY(oq_tokenizer_open(HERE, &tokenizer, err));
    oq_status status = encode(tokenizer, text, err);
    if (status == OQ_OK)
        status =
            encode(tokenizer, OQ_SPAN("<s>ab  abc's 1234,\r\n\te\u0323\u0301 \u4e2d\U0001f600<|endoftext|> "), err);
    oq_tokenizer_close(tokenizer);

    /* GGUF cannot hold every sound tokenizer, so this may refuse. */
    oq_error refusal;
    json_t *metadata = json_object();
    fuzz_require(oq_describe_tokenizer(HERE, ".", NULL, EMBEDDING_ROWS, metadata, &refusal) != OQ_ERR_MEMORY);
    json_decref(metadata);
    return status;
}

oq_status fuzz_read_document(const char *name, oq_span bytes, const char *field, oq_error *err) {
    oq_buffer loaded = {0}, text = {0};
    oq_source_kind kind;
    bool has_fields = false;
    oq_status status = oq_source_load(&(oq_text_source){name, bytes.data, bytes.size}, &loaded, &kind, err);
    if (status == OQ_OK && kind == OQ_SOURCE_TEXT) {
        status = oq_append_document(name, (oq_span){loaded.data, loaded.size}, (oq_text_options){.field = field}, &text,
                                    &has_fields, err);
        fuzz_require(status != OQ_OK || (text.size && oq_valid_utf8_prefix(text.data, text.size) == text.size));
    }
    oq_buffer_free(&loaded);
    oq_buffer_free(&text);
    return status;
}

oq_status fuzz_read_records(const char *name, oq_span input, oq_error *err) {
    oq_span bytes = fuzz_next_part(&input);
    char *field = strndup(input.data, input.size);
    oq_status status = fuzz_read_document(name, bytes, input.size ? field : NULL, err);
    free(field);
    return status;
}
