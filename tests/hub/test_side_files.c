#include <sys/stat.h>
#include <unistd.h>

#include "lib/hub/side_files.h"
#include "tests/support/scratch.h"

static void weights_code_and_training_state_are_not_side_files(void **state) {
    (void)state;
    const char *const side[] = {"tokenizer.model",
                                "vocab.json",
                                "merges.txt",
                                "tokenizer_config.json",
                                "special_tokens_map.json",
                                "added_tokens.json",
                                "preprocessor_config.json",
                                "LICENSE",
                                "LICENSE.MIT",
                                "Licence.txt",
                                "MODEL_LICENSE.md",
                                "Notice",
                                "USE_POLICY.md"};
    const char *const other[] = {"config.json",
                                 "README.md",
                                 "model.safetensors.index.json",
                                 "pytorch_model.bin",
                                 "pytorch_model.bin.index.json",
                                 "pytorch_model-00001-of-00002.bin",
                                 "optimizer.pt",
                                 "license_check.py",
                                 "onnx/tokenizer.json",
                                 "original/LICENSE",
                                 "._LICENSE",
                                 "LICENSE\xff",
                                 "additional_chat_templates/deeper/a.jinja"};
    for (size_t i = 0; i < OQ_COUNT(side); i++)
        if (!oq_is_side_file(side[i]))
            stop_test("%s was left out", side[i]);
    for (size_t i = 0; i < OQ_COUNT(other); i++)
        if (oq_is_side_file(other[i]))
            stop_test("%s was taken", other[i]);
}

static void the_list_is_sorted_and_holds_only_files_that_can_be_read(void **state) {
    (void)state;
    oq_error err;
    require(mkdir("additional_chat_templates", 0777) == 0 && mkdir("licenses", 0777) == 0);
    const char *const files[] = {"vocab.json", "config.json", "additional_chat_templates/tools.jinja", "LICENSE"};
    for (size_t i = 0; i < OQ_COUNT(files); i++)
        scratch_write_text(files[i], "x");
    require(symlink("vocab.json", "tokenizer.json") == 0 && symlink("nothing", "merges.txt") == 0);
    json_t *names, *expected = json_pack("[ssss]", "LICENSE", files[2], "tokenizer.json", "vocab.json");
    assert_ok(oq_list_side_files(".", &names, &err));
    assert_true(json_equal(names, expected));
    json_decref(names);
    json_decref(expected);
    assert_refused(oq_list_side_files("missing", &names, &err), "cannot list missing");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(weights_code_and_training_state_are_not_side_files),
        scratch_test(the_list_is_sorted_and_holds_only_files_that_can_be_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
