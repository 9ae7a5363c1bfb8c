/* Prints token ids as JSON, for the tests that compare them with other libraries.
 *
 *   print_ids encode MODEL                      each string of a JSON list on stdin, on its own
 *   print_ids decode MODEL                      the other way: the text of each list of ids in a JSON list on stdin
 *   print_ids corpus MODEL VOCABULARY FILE...   the files, as calibration reads them
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/corpus/corpus.h"
#include "lib/io/json.h"
#include "lib/tokenizer/tokenizer.h"
#include "tests/text/family.h"

static void print_list(const int32_t *ids, size_t count) {
    putchar('[');
    for (size_t i = 0; i < count; i++)
        printf("%s%d", i ? "," : "", (int)ids[i]);
    putchar(']');
}

static oq_status print_each(oq_tokenizer *tokenizer, const json_t *texts, oq_error *err) {
    printf("{\"bos\": %d, \"ids\": [", (int)oq_tokenizer_bos(tokenizer));
    for (size_t i = 0; i < json_array_size(texts); i++) {
        const json_t *text = json_array_get(texts, i);
        int32_t *ids;
        size_t count;
        OQ_TRY(oq_tokenizer_encode(tokenizer, json_string_value(text), json_string_length(text), &ids, &count, err));
        fputs(i ? "," : "", stdout);
        print_list(ids, count);
        free(ids);
    }
    puts("]}");
    return OQ_OK;
}

static oq_status print_text(const oq_tokenizer *tokenizer, const json_t *list, oq_error *err) {
    size_t count = json_array_size(list), length;
    int32_t *ids = calloc(count + 1, sizeof *ids);
    if (!ids)
        return OQ_NO_MEMORY(err);
    for (size_t i = 0; i < count; i++)
        ids[i] = (int32_t)json_integer_value(json_array_get(list, i));
    char *text;
    oq_status status = oq_tokenizer_decode(tokenizer, ids, count, &text, &length, err);
    free(ids);
    OQ_TRY(status);
    json_t *string = json_stringn(text, length);
    json_dumpf(string, stdout, JSON_ENCODE_ANY);
    json_decref(string);
    free(text);
    return OQ_OK;
}

static oq_status print_texts(oq_tokenizer *tokenizer, const json_t *lists, oq_error *err) {
    putchar('[');
    for (size_t i = 0; i < json_array_size(lists); i++) {
        fputs(i ? "," : "", stdout);
        OQ_TRY(print_text(tokenizer, json_array_get(lists, i), err));
    }
    puts("]");
    return OQ_OK;
}

static oq_status convert_stdin(const char *model, oq_status (*print)(oq_tokenizer *, const json_t *, oq_error *),
                               oq_error *err) {
    oq_tokenizer *tokenizer;
    OQ_TRY(oq_tokenizer_open(with_family(model), &tokenizer, err));
    json_error_t problem;
    json_t *items = json_loadf(stdin, JSON_ALLOW_NUL, &problem);
    oq_status status = items ? print(tokenizer, items, err) : OQ_FAIL(err, OQ_ERR_INPUT, "stdin: %s", problem.text);
    json_decref(items);
    oq_tokenizer_close(tokenizer);
    return status;
}

static oq_status print_corpus(const char *model, size_t vocabulary, char **paths, size_t n_paths, oq_error *err) {
    oq_text_source *sources = calloc(n_paths, sizeof *sources);
    if (!sources)
        return OQ_NO_MEMORY(err);
    for (size_t i = 0; i < n_paths; i++)
        sources[i].name = paths[i];
    oq_corpus corpus;
    oq_status status =
        oq_corpus_read(sources, n_paths, (oq_text_options){0}, with_family(model), vocabulary, &corpus, err);
    free(sources);
    OQ_TRY(status);
    printf("{\"bos\": %d, \"window_length\": %zu, \"crc32\": %u, \"ids\": ", (int)corpus.bos, corpus.window_length,
           (unsigned)corpus.crc32);
    print_list(corpus.ids, corpus.count);
    puts("}");
    oq_corpus_free(&corpus);
    return OQ_OK;
}

int main(int argc, char **argv) {
    oq_error err = {"usage: print_ids encode|decode MODEL, or print_ids corpus MODEL VOCABULARY FILE..."};
    oq_status status = OQ_ERR_INPUT;
    if (argc == 3 && strcmp(argv[1], "encode") == 0)
        status = convert_stdin(argv[2], print_each, &err);
    else if (argc == 3 && strcmp(argv[1], "decode") == 0)
        status = convert_stdin(argv[2], print_texts, &err);
    else if (argc >= 5 && strcmp(argv[1], "corpus") == 0)
        status = print_corpus(argv[2], strtoul(argv[3], NULL, 10), argv + 4, (size_t)argc - 4, &err);
    if (status != OQ_OK)
        fprintf(stderr, "%s\n", err.message);
    return status == OQ_OK ? 0 : 2;
}
