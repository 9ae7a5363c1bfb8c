/* copy_gguf FILE DIRECTORY: prints the metadata and the tensors' types and shapes as JSON, and writes all but the keys
 * that start with "unwritten." to a new model.gguf. */
#include <stdio.h>

#include "lib/io/gguf.h"
#include "lib/io/tensor_set.h"
#include "lib/io/tensor_writer.h"
#include "tests/support/testing.h"

int main(int argc, char **argv) {
    oq_error err;
    oq_tensor_set set = {0};
    oq_tensor_writer writer = {0};
    uint64_t bytes;
    require(argc == 3);
    assert_ok(oq_tensor_set_open_gguf(&set, argv[1], &err));
    json_t *found = json_deep_copy(oq_gguf_metadata(set.shards)), *kept = json_object(), *value;
    const char *key;
    json_object_foreach(found, key, value) {
        if (strncmp(key, "unwritten.", 10) != 0 && strcmp(key, "general.alignment") != 0)
            json_object_set(kept, key, value);
    }
    for (const oq_tensor *t = set.tensors; t < set.tensors + set.count; t++) {
        json_object_set_new(found, t->name, json_sprintf("%s %s", t->dtype, oq_shape_format(t->shape).text));
        oq_writer_declare(&writer, t->name, "", t->dtype, t->shape);
    }
    assert_ok(oq_writer_lay_out_gguf(&writer, kept, &bytes, &err));
    assert_ok(oq_writer_create(&writer, argv[2], NULL, &err));
    for (const oq_tensor *t = set.tensors; t < set.tensors + set.count; t++)
        assert_ok(oq_writer_put(&writer, t->name, "", t->data, &err));
    assert_ok(oq_writer_finish(&writer, &err));
    require(json_dumpf(found, stdout, 0) == 0);
    json_decref(found);
    json_decref(kept);
    oq_writer_free(&writer);
    oq_tensor_set_free(&set);
    return 0;
}
