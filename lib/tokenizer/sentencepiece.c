#include "lib/tokenizer/sentencepiece.h"

#include <ctype.h>
#include <math.h>

#include "lib/io/unicode.h"
#include "lib/tokenizer/vocabulary.h"

/* ---- The wire format of Protocol Buffers, read without a schema ---- */

typedef enum { WIRE_VARINT = 0, WIRE_FIXED64 = 1, WIRE_BYTES = 2, WIRE_FIXED32 = 5 } wire_type;

typedef struct {
    uint64_t number;
    wire_type type;
    uint64_t value; /* of a number; a float's bits */
    oq_span bytes;  /* of a string or a nested message */
} protobuf_field;

static bool take_bytes(oq_span *message, uint64_t size, oq_span *taken) {
    if (size > message->size)
        return false;
    *taken = oq_span_slice(*message, 0, (size_t)size);
    *message = oq_span_slice(*message, (size_t)size, message->size);
    return true;
}

static bool take_varint(oq_span *message, uint64_t *value) {
    *value = 0;
    oq_span byte;
    for (unsigned shift = 0; shift < 64 && take_bytes(message, 1, &byte); shift += 7) {
        *value |= (uint64_t)(*byte.data & 0x7f) << shift;
        if (!(*byte.data & 0x80))
            return true;
    }
    return false;
}

static bool take_little_endian(oq_span *message, size_t size, uint64_t *value) {
    oq_span bytes;
    if (!take_bytes(message, size, &bytes))
        return false;
    for (*value = 0; size; size--)
        *value = *value << 8 | (uint8_t)bytes.data[size - 1];
    return true;
}

/* Takes the first field off `message`. False if it is malformed or cut short. */
static bool protobuf_next(oq_span *message, protobuf_field *field) {
    uint64_t tag, size;
    if (!take_varint(message, &tag) || !(tag >> 3))
        return false;
    *field = (protobuf_field){.number = tag >> 3, .type = (wire_type)(tag & 7)};
    switch (field->type) {
    case WIRE_VARINT:
        return take_varint(message, &field->value);
    case WIRE_FIXED64:
        return take_little_endian(message, 8, &field->value);
    case WIRE_FIXED32:
        return take_little_endian(message, 4, &field->value);
    case WIRE_BYTES:
        return take_varint(message, &size) && take_bytes(message, size, &field->bytes);
    default:
        return false;
    }
}

/* ---- The model, with the field numbers and defaults of sentencepiece_model.proto ---- */

enum { MODEL_PIECE = 1, MODEL_TRAINER = 2, MODEL_NORMALIZER = 3 };
enum { PIECE_TEXT = 1, PIECE_SCORE = 2, PIECE_TYPE = 3 };
enum { TRAINER_ALGORITHM = 3, TRAINER_SPACE_AS_SUFFIX = 24, TRAINER_BYTE_FALLBACK = 35, TRAINER_BOS = 46 };
enum { NORMALIZER_NAME = 1, NORMALIZER_MAP, NORMALIZER_PREFIX, NORMALIZER_REMOVE_SPACES, NORMALIZER_ESCAPE_SPACES };
enum { UNIGRAM = 1, BPE, WORD, CHARACTER };

typedef struct {
    oq_sentencepiece *model;
    const char *file_start;
    oq_buffer pieces;
    oq_sp_piece piece; /* the one being read */
    bool has_trainer, has_normalizer, space_as_suffix, escape_spaces;
    uint64_t algorithm;
    oq_span normalizer_name, character_map;
} parser;

typedef oq_status field_reader(parser *p, const protobuf_field *field, oq_error *err);

static oq_status read_message(parser *p, oq_span message, field_reader *read_field, oq_error *err) {
    while (message.size) {
        size_t offset = (size_t)(message.data - p->file_start);
        protobuf_field field;
        if (!protobuf_next(&message, &field))
            return OQ_FAIL(err, OQ_ERR_INPUT, "not a SentencePiece model, or damaged or truncated at byte %zu", offset);
        OQ_TRY(read_field(p, &field, err));
    }
    return OQ_OK;
}

/* As in any protobuf parser, a field of the wrong type counts as an unknown one. */
static bool is(const protobuf_field *field, uint64_t number, wire_type type) {
    return field->number == number && field->type == type;
}

static size_t count_pieces(const parser *p) {
    return p->pieces.size / sizeof(oq_sp_piece);
}

static oq_status refuse_piece(const parser *p, const char *fault, oq_error *err) {
    return OQ_FAIL(err, OQ_ERR_INPUT, "piece %zu of the SentencePiece model %s", count_pieces(p), fault);
}

static oq_status read_piece_field(parser *p, const protobuf_field *field, oq_error *err) {
    if (is(field, PIECE_TEXT, WIRE_BYTES)) {
        p->piece.text = field->bytes;
    } else if (is(field, PIECE_SCORE, WIRE_FIXED32)) {
        memcpy(&p->piece.score, &(uint32_t){(uint32_t)field->value}, sizeof p->piece.score);
    } else if (is(field, PIECE_TYPE, WIRE_VARINT)) {
        if (field->value < OQ_SP_NORMAL || field->value > OQ_SP_BYTE)
            return refuse_piece(p, "has an unknown type", err);
        p->piece.type = (oq_sp_type)field->value;
    }
    return OQ_OK;
}

static oq_status read_piece(parser *p, oq_span message, oq_error *err) {
    p->piece = (oq_sp_piece){.type = OQ_SP_NORMAL};
    OQ_TRY(read_message(p, message, read_piece_field, err));
    oq_span text = p->piece.text;
    if (!text.size || text.size > OQ_LONGEST_TOKEN)
        return refuse_piece(p, text.size ? "is too long" : "is empty", err);
    if (oq_valid_utf8_prefix(text.data, text.size) != text.size)
        return refuse_piece(p, "is not valid UTF-8", err);
    if (isnan(p->piece.score))
        return refuse_piece(p, "has NaN for a score", err);
    OQ_TRY(oq_check_token_count(count_pieces(p) + 1, "tokens", err));
    if (p->piece.type == OQ_SP_UNKNOWN)
        p->model->unknown = (int32_t)count_pieces(p);
    return oq_buffer_append(&p->pieces, &p->piece, sizeof p->piece, err);
}

static oq_status read_trainer_field(parser *p, const protobuf_field *field, oq_error *err) {
    (void)err;
    if (is(field, TRAINER_ALGORITHM, WIRE_VARINT))
        p->algorithm = field->value;
    else if (is(field, TRAINER_SPACE_AS_SUFFIX, WIRE_VARINT))
        p->space_as_suffix = field->value;
    else if (is(field, TRAINER_BYTE_FALLBACK, WIRE_VARINT))
        p->model->byte_fallback = field->value;
    else if (is(field, TRAINER_BOS, WIRE_BYTES))
        p->model->bos = field->bytes;
    return OQ_OK;
}

static oq_status read_normalizer_field(parser *p, const protobuf_field *field, oq_error *err) {
    (void)err;
    if (is(field, NORMALIZER_NAME, WIRE_BYTES))
        p->normalizer_name = field->bytes;
    else if (is(field, NORMALIZER_MAP, WIRE_BYTES))
        p->character_map = field->bytes;
    else if (is(field, NORMALIZER_PREFIX, WIRE_VARINT))
        p->model->add_dummy_prefix = field->value;
    else if (is(field, NORMALIZER_REMOVE_SPACES, WIRE_VARINT))
        p->model->remove_extra_whitespaces = field->value;
    else if (is(field, NORMALIZER_ESCAPE_SPACES, WIRE_VARINT))
        p->escape_spaces = field->value;
    return OQ_OK;
}

static oq_status read_model_field(parser *p, const protobuf_field *field, oq_error *err) {
    if (is(field, MODEL_PIECE, WIRE_BYTES))
        return read_piece(p, field->bytes, err);
    if (is(field, MODEL_TRAINER, WIRE_BYTES)) {
        p->has_trainer = true;
        return read_message(p, field->bytes, read_trainer_field, err);
    }
    if (is(field, MODEL_NORMALIZER, WIRE_BYTES)) {
        p->has_normalizer = true;
        return read_message(p, field->bytes, read_normalizer_field, err);
    }
    return OQ_OK;
}

static oq_status check_settings(const parser *p, oq_error *err) {
    static const char *const algorithms[] = {[UNIGRAM] = "Unigram", [WORD] = "word", [CHARACTER] = "character"};
    /* The settings come last, so a file that was cut between two pieces lacks them. */
    if (!p->has_trainer || !p->has_normalizer || p->algorithm < UNIGRAM || p->algorithm > CHARACTER)
        return OQ_FAIL(err, OQ_ERR_INPUT, "not a SentencePiece model, or damaged or truncated before its settings");
    if (p->algorithm != BPE)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "a SentencePiece %s model is not supported, only BPE",
                       algorithms[p->algorithm]);
    if (p->character_map.size) {
        oq_span name = p->normalizer_name;
        name.size = oq_valid_utf8_prefix(name.data, name.size);
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "SentencePiece's character map \"%.*s\" is not supported",
                       oq_quoted_size(name), name.data);
    }
    if (p->space_as_suffix || !p->escape_spaces)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "SentencePiece %s is not supported",
                       p->space_as_suffix ? "with treat_whitespace_as_suffix" : "without escape_whitespaces");
    if (p->model->unknown < 0)
        return OQ_FAIL(err, OQ_ERR_INPUT, "the SentencePiece model has no piece for unknown characters");
    if (oq_valid_utf8_prefix(p->model->bos.data, p->model->bos.size) != p->model->bos.size)
        return OQ_FAIL(err, OQ_ERR_INPUT, "the SentencePiece model's BOS is not valid UTF-8");
    return OQ_OK;
}

static bool is_base64(char c) {
    return isalnum((uint8_t)c) || c == '+' || c == '/' || c == '=';
}

/* Llama 3 keeps such a file under the same name. Each line is a token in base64, a space and a rank. */
static bool is_tiktoken(oq_span file) {
    size_t at = 0;
    while (at < file.size && is_base64(file.data[at]))
        at++;
    return at > 0 && at % 4 == 0 && at + 1 < file.size && file.data[at] == ' ' && isdigit((uint8_t)file.data[at + 1]);
}

oq_status oq_sentencepiece_parse(oq_span file, oq_sentencepiece *model, oq_error *err) {
    *model = (oq_sentencepiece){
        .unknown = -1, .bos = OQ_SPAN("<s>"), .add_dummy_prefix = true, .remove_extra_whitespaces = true};
    if (is_tiktoken(file))
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                       "a tiktoken vocabulary is not supported, as it lacks the pattern and the special tokens; copy "
                       "tokenizer.json from the model's transformers version");
    parser p = {.model = model,
                .file_start = file.data,
                .escape_spaces = true,
                .algorithm = UNIGRAM,
                .normalizer_name = OQ_SPAN("")};
    oq_status status = read_message(&p, file, read_model_field, err);
    model->pieces = (oq_sp_piece *)p.pieces.data;
    model->n_pieces = count_pieces(&p);
    return status == OQ_OK ? check_settings(&p, err) : status;
}
