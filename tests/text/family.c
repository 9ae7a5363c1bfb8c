#include "tests/text/family.h"

#include <stdlib.h>

#include "lib/models/registry.h"

oq_tokenizer_source with_family(const char *path) {
    oq_error err;
    json_t *config = NULL;
    oq_status status = oq_json_read_if_present(path, "config.json", &config, &err);
    oq_family *family = oq_choose_family((oq_config){config, &status, &err}, false);
    oq_tokenizer_source source = {path, family ? family->tokenizer : (oq_tokenizer_traits){0}};
    free(family);
    json_decref(config);
    return source;
}
