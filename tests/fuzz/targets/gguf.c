/* A GGUF file: its container, its config and its tokenizer. */
#include "lib/io/gguf.h"
#include "lib/formats/gguf/config.h"
#include "tests/fuzz/fuzz.h"

FUZZ_TARGET(gguf) {
    fuzz_write(OQ_GGUF_FILE, input);
    oq_model model = {0};
    oq_status status = oq_gguf_open_model(&model, OQ_GGUF_FILE, err);
    bool has_container = model.tensors.tensors != NULL;
    if (has_container)
        fuzz_check_shard(model.tensors.shards);
    oq_model_free(&model);
    if (!has_container || status == OQ_ERR_MEMORY)
        return status;
    oq_status tokenizer = fuzz_use_tokenizer(OQ_SPAN("ab"), err); /* which does not need a sound config */
    return tokenizer == OQ_OK ? status : tokenizer;
}
