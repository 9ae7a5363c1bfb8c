/* omniq's C interface: calibrate a model at one setting or many, score one, and rewrite one in another format.
 *
 * Build with `pkg-config --cflags --libs omniq`. Each option is that of the commands' flag of the same name, and each
 * result is what they print with --json; the manual describes both. The library never prints or exits. Make one
 * call at a time: each uses all the threads that it is given. Nothing depends on the caller's locale.
 *
 * Signals do no harm, though they may wait for a matrix product to end. A call handles SIGBUS, unless the program does,
 * and fails with OQ_ERR_IO if an input changes under it. */
#ifndef OQ_OMNIQ_H
#define OQ_OMNIQ_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    OQ_OK,
    OQ_ERR_INPUT,       /* a file, option or value is wrong */
    OQ_ERR_UNSUPPORTED, /* valid, but not something omniq does */
    OQ_ERR_IO,          /* a write or a transfer failed */
    OQ_ERR_MEMORY,
    OQ_ERR_NUMERIC,
    OQ_ERR_DEVICE,
    OQ_ERR_CANCELLED, /* the progress callback asked to stop */
    OQ_ERR_PARTIAL,   /* some of a sweep's points failed; there is a result all the same */
} oq_status;

/* Owned by the caller. The message names what is at fault and says what to do about it. */
typedef struct {
    char message[2048];
} oq_error;

/* Either function may be NULL. Both are called from the calling thread. */
typedef struct {
    /* Called often. `fraction` runs from 0 to 1 within a stage, in proportion to time. Return false to stop the work,
     * which then ends with OQ_ERR_CANCELLED and writes no output. The same call resumes a calibration or, without
     * `overwrite`, a sweep. */
    bool (*advance)(void *context, const char *stage, double fraction);
    /* One line worth showing: news of the work, a choice that was made for the user, or a warning. */
    void (*note)(void *context, const char *line);
    void *context;
} oq_progress;

/* Optional help with text that takes other libraries to read, as the Python package gives it. Either function may be
 * NULL. Both are called from the calling thread, and what they give must last until the next call of either. */
typedef struct {
    /* Gives the records of a data set as JSON Lines, or ids as the bytes of a .npy file. `name` is from `calib` or, if
     * `is_scored`, from `text`. Leave `*data` NULL to have it read as a file. */
    oq_status (*load)(void *context, const char *name, bool is_scored, const oq_progress *progress, const char **data,
                      size_t *size, oq_error *err);
    /* Gives the UTF-8 text of one chat. `chat` is a JSON object with the record's `messages`, any `tools`, `documents`
     * and `chat_template_kwargs`, and the model's `special_tokens`. The template is Jinja, and is not to be trusted. */
    oq_status (*render)(void *context, const char *chat_template, const char *chat, const oq_progress *progress,
                        const char **text, size_t *size, oq_error *err);
    void *context;
} oq_reader;

/* For a number: let omniq choose. A NULL string means the same. */
#define OQ_AUTO (-1)
/* For group_size: one group for each output channel. */
#define OQ_GROUP_CHANNEL 0

typedef enum { OQ_DEFAULT, OQ_ON, OQ_OFF } oq_switch;

/* The processes that mpirun or srun has started. Each must make the same calls with the same options. */
typedef struct oq_team oq_team;

typedef struct {
    const char *device;       /* "cpu", "cuda" or "cuda:N" */
    const char *compute_type; /* "f32", "bf16" or "f16" */
    int64_t threads;
} oq_device_options;

typedef struct {          /* NOLINT(clang-analyzer-optin.performance.Padding): fields are only ever added at the end */
    const char *model;    /* a directory, or a hub name such as owner/name */
    const char *revision; /* of a model on the hub */
    const char *output;   /* a directory, or a file that ends in .gguf; a dry run needs none */
    oq_device_options device;

    int64_t wbits, group_size;
    const char *format; /* "compressed-tensors", "gptq", "awq", "gguf", "mlx" or "dense" */

    const char *method; /* "best", "omniquant" or "rtn" */
    const char *effort; /* "quick", "standard" or "thorough" */
    oq_switch lwc, let;
    const char *const *calib; /* paths; with none, the built-in text serves */
    size_t n_calib;
    int64_t nsamples, seqlen, epochs, batch_size, seed;
    double lwc_lr, let_lr, alpha;

    bool symmetric, aug_loss, overwrite, dry_run;

    oq_switch second_order; /* OQ_OFF for --no-second-order */
    int64_t rounding_steps, polish_steps;
    double rounding_lr;
    const char *text_field;

    int64_t abits; /* 16 leaves the activations in floating point, as OQ_AUTO does without a scheme */
    bool quantize_qkv;
    const char *const *ignore; /* patterns of layers to leave in floating point */
    size_t n_ignore;

    const char *gguf_type;  /* "q4_k_m" and so on */
    int64_t max_shard_size; /* in bytes */

    double target_bits;            /* in place of wbits: the most that a weight may take on average, with its scales */
    const char *const *layer_bits; /* each is PATTERN=N */
    size_t n_layer_bits;
    int64_t max_memory; /* in bytes */
    oq_team *team;      /* NULL to work alone */

    int64_t fisher_tokens;  /* for two-sided error feedback; 0 leaves it out */
    int64_t sampled_tokens; /* that the original model writes, beside the calibration text; 0 leaves them out */
    int64_t fresh_tokens;   /* more of those, for polishing alone, which then moves codes */

    const oq_reader *reader; /* may be NULL */
    oq_switch chat_template; /* OQ_OFF for --no-chat-template */

    const char *scheme;   /* "NVFP4", "FP8_DYNAMIC", "W4A16" and so on, in place of the bits and groups */
    const char *kv_cache; /* "fp8" stores scales for the cache of keys and values */
} oq_calibrate_options;

typedef struct {
    const char *model, *revision;
    const char *reference; /* optional: the original, to compare with */
    oq_device_options device;
    const char *const *text; /* paths */
    size_t n_text;
    int64_t seqlen, windows;
    const char *text_field;

    const char *prompt; /* to continue, in place of `text` to score */
    int64_t max_new_tokens;

    const oq_reader *reader;
    oq_switch chat_template;
} oq_eval_options;

typedef struct {
    const char *checkpoint, *output, *format;
    oq_device_options device;
    int64_t max_shard_size;
    bool overwrite;
} oq_export_options;

typedef struct {
    const int64_t *values;
    size_t count;
} oq_integers;

typedef struct {
    const double *values;
    size_t count;
} oq_reals;

typedef struct {
    const char *const *values;
    size_t count;
} oq_strings;

typedef struct {
    /* For every point. Its output is the sweep's directory. An empty list below leaves that option as it is here. */
    const oq_calibrate_options *common;

    oq_integers wbits; /* a point has one value from these three and `schemes` */
    oq_reals target_bits;
    oq_strings gguf_types;
    oq_integers abits, group_sizes;
    oq_strings methods;

    oq_strings text; /* to score on; without any, the held-out windows serve */
    int64_t eval_seqlen, eval_windows;
    const char *eval_text_field;

    oq_strings schemes;
} oq_sweep_options;

const char *oq_version(void);

/* Gives NULL if the process was started on its own, or OMNIQ_MPI is 0. Otherwise it starts MPI, unless the program
 * has. */
oq_status oq_team_join(oq_team **team, oq_error *err);
void oq_team_leave(oq_team *team);

/* Every rank gets the result or the error. This is true for the one that should show it, and for NULL. */
bool oq_team_leads(const oq_team *team);

/* Start from these, so that options added later get their defaults. */
oq_calibrate_options oq_calibrate_defaults(void);
oq_eval_options oq_eval_defaults(void);
oq_export_options oq_export_defaults(void);
oq_sweep_options oq_sweep_defaults(void);

typedef enum { OQ_CALIBRATE, OQ_EVAL, OQ_EXPORT, OQ_SWEEP } oq_command;

/* What a flag does, and to which type of field. Numbers come last. */
typedef enum {
    OQ_SETS_TRUE,     /* bool */
    OQ_SETS_ON,       /* oq_switch */
    OQ_SETS_OFF,      /* oq_switch */
    OQ_TAKES_TEXT,    /* const char * */
    OQ_TAKES_TEXTS,   /* an array of those and its count, as in oq_strings */
    OQ_TAKES_INTEGER, /* int64_t */
    OQ_TAKES_GROUP,   /* int64_t: a size, auto or channel */
    OQ_TAKES_BYTES,   /* int64_t: a size with an optional unit, such as 5GB */
    OQ_TAKES_REAL,    /* double */
} oq_option_kind;

/* A flag, for a program that parses or shows them. Each array of names may be NULL, or else ends in NULL. */
typedef struct {
    const char *flag;              /* with its dashes */
    const char *placeholder;       /* for the value, such as FILE; NULL if it takes none */
    const char *help;              /* NULL for another spelling of a flag, or one that a neighbour's help covers */
    const char *const *choices;    /* values to offer */
    const char *const *peer_names; /* what other quantizers call it */
    void *field;
    oq_option_kind kind;
    bool is_list; /* the field is a sweep's oq_integers, oq_reals or oq_strings of that kind */
} oq_option;

/* Gives the number of a command's flags, and describes up to `room` of them, starting with its model. The fields lie in
 * `options`, which is that command's struct, and for a sweep also in its `common`, which must be set. */
size_t oq_describe_options(oq_command command, void *options, oq_option *described, size_t room);

/* On success `*json` is the text of one JSON object, which the caller frees. `progress` may be NULL.
 * OQ_ERR_INPUT and OQ_ERR_UNSUPPORTED mean that the call or its input is wrong. */
oq_status oq_calibrate(const oq_calibrate_options *options, const oq_progress *progress, char **json, oq_error *err);
oq_status oq_eval(const oq_eval_options *options, const oq_progress *progress, char **json, oq_error *err);

oq_status oq_export_checkpoint(const oq_export_options *options, const oq_progress *progress, char **json,
                               oq_error *err);

/* With OQ_ERR_PARTIAL there is a result too. */
oq_status oq_sweep(const oq_sweep_options *options, const oq_progress *progress, char **json, oq_error *err);

#ifdef __cplusplus
}
#endif

#endif
