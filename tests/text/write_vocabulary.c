/* write_vocabulary MODEL VOCABULARY NAME DIRECTORY: writes a model.gguf with the model's tokenizer and no tensors,
 * which is all that llama-tokenize needs. */
#include <stdio.h>
#include <stdlib.h>

#include "lib/io/tensor_writer.h"
#include "lib/tokenizer/to_gguf.h"
#include "tests/text/family.h"

static oq_status write_file(char **argv, json_t **config, json_t *metadata, oq_tensor_writer *writer, oq_error *err) {
    uint64_t bytes;
    OQ_TRY(oq_json_read_if_present(argv[1], "config.json", config, err));
    OQ_TRY(oq_describe_tokenizer(with_family(argv[1]), argv[1], *config, strtoul(argv[2], NULL, 10), metadata, err));
    OQ_TRY(oq_writer_lay_out_gguf(writer, metadata, &bytes, err));
    OQ_TRY(oq_make_directories(argv[4], err));
    OQ_TRY(oq_writer_create(writer, argv[4], NULL, err));
    return oq_writer_finish(writer, err);
}

int main(int argc, char **argv) {
    if (argc != 5)
        return 1;
    oq_error err;
    oq_tensor_writer writer = {0};
    json_t *config = NULL,
           *metadata = json_pack("{s:s, s:s}", "general.architecture", "llama", "general.name", argv[3]);
    oq_status status = write_file(argv, &config, metadata, &writer, &err);
    if (status != OQ_OK)
        fprintf(stderr, "%s\n", err.message);
    oq_writer_free(&writer);
    json_decref(config);
    json_decref(metadata);
    return status == OQ_OK ? 0 : 2;
}
