#include "lib/formats/local_commands.h"

#include "lib/notify.h"
#include "lib/tokenizer/tokenizer.h"

json_t *oq_local_load_commands(const oq_format *format, const oq_scheme *scheme, const char *word, bool is_file) {
    bool takes_text = oq_has_tokenizer_files(scheme->model->tokenizer_directory.text);
    const char *file = is_file ? "" : "/model.gguf";
    if (format == &oq_format_gguf)
        return json_pack("{s:o}", "llama.cpp",
                         takes_text ? json_sprintf("llama-completion -m %s%s -p Hello -n 64", word, file)
                                    : json_sprintf("llama-bench -m %s%s -p 8 -n 8", word, file));
    return json_pack("{s:o}", "mlx-lm",
                     takes_text ? json_sprintf("mlx_lm.generate --model %s --prompt Hello", word)
                                : json_sprintf("python -c 'import pathlib, sys, mlx_lm.utils as u; "
                                               "u.load_model(pathlib.Path(sys.argv[1]))' %s",
                                               word));
}

void oq_note_missing_tokenizer(const oq_model *model, const oq_progress *progress) {
    if (!oq_has_tokenizer_files(model->tokenizer_directory.text))
        oq_note(progress, "note: the model has no tokenizer, so the output takes token ids alone; for text, put its "
                          "tokenizer.json beside its weights first");
}
