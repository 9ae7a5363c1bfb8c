/* Reads vocab.json and merges.txt, the byte-level BPE of GPT-2, OPT and Qwen. The class decides how text is split. */
#include <stdlib.h>

#include "lib/io/files.h"
#include "lib/io/unicode.h"
#include "lib/tokenizer/json_fields.h"
#include "lib/tokenizer/readers.h"
#include "lib/tokenizer/tokenizer_config.h"

#define END_OF_TEXT "<|endoftext|>"

enum { QWEN35, QWEN2, GPT2 };

static const oq_tokenizer_class classes[] = {
    [QWEN35] = {"Qwen3_5Tokenizer", .eos = END_OF_TEXT, .unk = END_OF_TEXT, .pad = END_OF_TEXT},
    [QWEN2] = {"Qwen2Tokenizer", .eos = END_OF_TEXT, .unk = END_OF_TEXT, .pad = END_OF_TEXT},
    [GPT2] = {"GPT2Tokenizer", .bos = END_OF_TEXT, .eos = END_OF_TEXT, .unk = END_OF_TEXT},
};

static oq_status add_stages(const oq_tokenizer_config *config, oq_tokenizer_parts *parts, oq_error *err) {
    bool qwen = config->class != &classes[GPT2];
    if (qwen) {
        oq_span pattern = config->class == &classes[QWEN35] ? OQ_SPAN(OQ_QWEN35_PATTERN) : OQ_SPAN(OQ_QWEN2_PATTERN);
        OQ_TRY(oq_stages_add(&parts->normalizer, (oq_stage_settings){.kind = OQ_STAGE_NFC}, err));
        OQ_TRY(oq_stages_add_regex_split(&parts->pre_tokenizer, pattern, OQ_SPLIT_ISOLATED, err));
    }
    bool prefix_space = flag(config->settings, "add_prefix_space", false);
    return oq_stages_add_byte_level(&parts->pre_tokenizer, prefix_space, !qwen, err);
}

static oq_status read_vocab(const char *directory, oq_vocabulary *vocabulary, oq_error *err) {
    oq_path path;
    json_t *tokens;
    OQ_TRY(oq_path_join(&path, directory, "vocab.json", err));
    OQ_TRY(oq_json_read_escaping_keys(path.text, &tokens, err));
    oq_status status = json_object_size(tokens) ? oq_read_vocabulary(tokens, vocabulary, err)
                                                : OQ_FAIL(err, OQ_ERR_INPUT, "it holds no tokens");
    json_decref(tokens);
    return oq_blame_file(path.text, status, err);
}

static oq_span take_line(oq_span *text) {
    const char *newline = memchr(text->data, '\n', text->size);
    oq_span line = {text->data, newline ? (size_t)(newline - text->data) : text->size};
    *text = oq_span_slice(*text, line.size + (newline != NULL), text->size);
    line.size -= line.size && line.data[line.size - 1] == '\r';
    return line;
}

static oq_status add_merges(oq_span text, oq_tokenizer_parts *parts, oq_error *err) {
    if (!text.size)
        return OQ_FAIL(err, OQ_ERR_INPUT, "it is empty");
    size_t n_lines = 0;
    for (oq_span rest = text; rest.size;)
        n_lines += take_line(&rest).size > 0;
    OQ_TRY(oq_bpe_create(&parts->vocabulary, n_lines, (oq_bpe_options){.unknown = OQ_NO_TOKEN}, &parts->bpe, err));
    for (size_t number = 1; text.size; number++) {
        oq_span line = take_line(&text);
        if (!line.size)
            continue;
        oq_status status = oq_is_merge_line(line) ? oq_add_merge_line(parts->bpe, line, err)
                                                  : OQ_FAIL(err, OQ_ERR_INPUT, "a merge must be two tokens");
        if (status != OQ_OK) {
            oq_add_context(err, "line %zu", number);
            return status;
        }
    }
    return OQ_OK;
}

static oq_status read_merges(const char *directory, oq_tokenizer_parts *parts, oq_error *err) {
    oq_path path;
    oq_mapped_file file;
    OQ_TRY(oq_path_join(&path, directory, "merges.txt", err));
    OQ_TRY(oq_map_description(path.text, &file, err));
    char *text;
    size_t length;
    oq_status status = oq_decode_text(file.data, file.size, path.text, &text, &length, err);
    oq_unmap_file(&file);
    OQ_TRY(status);
    status = add_merges((oq_span){text, length}, parts, err);
    free(text);
    return oq_blame_file(path.text, status, err);
}

static oq_status assemble(const char *directory, const oq_tokenizer_config *config, oq_tokenizer_parts *parts,
                          oq_error *err) {
    OQ_TRY(read_vocab(directory, &parts->vocabulary, err));
    OQ_TRY(read_merges(directory, parts, err));
    OQ_TRY(add_stages(config, parts, err));
    return oq_add_token_entries(&config->entries, parts->vocabulary.count, config->bos, parts, err);
}

oq_status oq_read_vocab_and_merges(oq_tokenizer_source source, oq_tokenizer_parts *parts, oq_error *err) {
    oq_tokenizer_config config;
    oq_status status = oq_tokenizer_config_read(source, "vocab.json", classes, OQ_COUNT(classes), &config, err);
    if (status == OQ_OK)
        status = assemble(source.path, &config, parts, err);
    oq_tokenizer_config_free(&config);
    return status;
}
