#include "lib/tokenizer/stages.h"

#include <stdint.h>
#include <stdlib.h>
#include <utf8proc.h>

enum { MOST_STAGES = 256 }; /* each is a level of recursion */
enum { LONGEST_PATTERN = 16384 };
enum { MOST_MARKS = 1000 }; /* in a row; utf8proc sorts them in quadratic time */

/* Against the text that entered the first stage. NFC or the marking of spaces can triple it, and spelling double it. */
enum { MOST_GROWTH = 16, FREE_BYTES = 1 << 16 };

struct oq_stage {
    oq_stage_kind kind;
    oq_pattern *pattern;
    oq_pattern_syntax syntax;
    oq_buffer source, content;
    bool if_absent, first_only, invert;
    oq_split_behavior behavior;
    oq_buffer rewritten; /* reused from piece to piece */
    uint64_t written;    /* for all earlier pieces */
};

/* The stages that a piece has yet to pass, and where it ends up. */
typedef struct {
    oq_stage *stages;
    size_t count;
    oq_piece_sink *sink;
    void *context;
    oq_meter *meter;
} route;

static oq_status compile(oq_stage_settings settings, oq_pattern **pattern, oq_error *err) {
    oq_span source = settings.pattern;
    if (source.size > LONGEST_PATTERN)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "a pattern of more than %d bytes is not supported", LONGEST_PATTERN);
    oq_status status = settings.metered ? oq_pattern_compile_metered(source, pattern, err)
                                        : oq_pattern_compile(source, settings.syntax, pattern, err);
    if (status != OQ_OK)
        oq_add_context(err, "pattern \"%.*s\"", oq_quoted_size(source), source.data);
    return status;
}

oq_status oq_stages_add(oq_stages *stages, oq_stage_settings settings, oq_error *err) {
    if (stages->count == MOST_STAGES)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "a sequence of over %d stages is not supported", MOST_STAGES);
    oq_stage *grown = realloc(stages->stages, (stages->count + 1) * sizeof *grown);
    if (!grown)
        return OQ_NO_MEMORY(err);
    stages->stages = grown;
    oq_stage *stage = &grown[stages->count++];
    *stage = (oq_stage){.kind = settings.kind,
                        .syntax = settings.syntax,
                        .if_absent = settings.if_absent,
                        .first_only = settings.first_only,
                        .invert = settings.invert,
                        .behavior = settings.behavior};
    if (settings.kind == OQ_STAGE_REPLACE || settings.kind == OQ_STAGE_SPLIT)
        OQ_TRY(compile(settings, &stage->pattern, err));
    OQ_TRY(oq_buffer_append(&stage->source, settings.pattern.data, settings.pattern.size, err));
    return oq_buffer_append(&stage->content, settings.content.data, settings.content.size, err);
}

oq_stage_settings oq_stages_settings(const oq_stages *stages, size_t index) {
    const oq_stage *stage = &stages->stages[index];
    return (oq_stage_settings){.kind = stage->kind,
                               .pattern = {stage->source.data, stage->source.size},
                               .syntax = stage->syntax,
                               .content = {stage->content.data, stage->content.size},
                               .if_absent = stage->if_absent,
                               .first_only = stage->first_only,
                               .behavior = stage->behavior,
                               .invert = stage->invert};
}

oq_status oq_stages_add_regex_split(oq_stages *stages, oq_span pattern, oq_split_behavior behavior, oq_error *err) {
    oq_stage_settings split = {
        .kind = OQ_STAGE_SPLIT, .pattern = pattern, .syntax = OQ_PATTERN_REGEX, .behavior = behavior};
    return oq_stages_add(stages, split, err);
}

oq_status oq_stages_add_byte_level(oq_stages *stages, bool prefix_space, bool gpt2_split, oq_error *err) {
    oq_stage_settings prepend = {.kind = OQ_STAGE_PREPEND, .content = OQ_SPAN(" "), .if_absent = true};
    if (prefix_space)
        OQ_TRY(oq_stages_add(stages, prepend, err));
    if (gpt2_split)
        OQ_TRY(oq_stages_add_regex_split(stages, OQ_SPAN(OQ_GPT2_PATTERN), OQ_SPLIT_ISOLATED, err));
    return oq_stages_add(stages, (oq_stage_settings){.kind = OQ_STAGE_SPELL_BYTES}, err);
}

void oq_stages_free(oq_stages *stages) {
    for (size_t i = 0; i < stages->count; i++) {
        oq_pattern_free(stages->stages[i].pattern);
        oq_buffer_free(&stages->stages[i].source);
        oq_buffer_free(&stages->stages[i].content);
        oq_buffer_free(&stages->stages[i].rewritten);
    }
    free(stages->stages);
    *stages = (oq_stages){0};
}

static oq_status compose(oq_span text, oq_buffer *out, oq_error *err) {
    uint8_t *composed;
    utf8proc_ssize_t size = utf8proc_map((const uint8_t *)text.data, (utf8proc_ssize_t)text.size, &composed,
                                         UTF8PROC_STABLE | UTF8PROC_COMPOSE);
    /* The text is valid UTF-8, so only memory can fail. */
    oq_status status = size < 0 ? OQ_NO_MEMORY(err) : oq_buffer_append(out, composed, (size_t)size, err);
    free(composed);
    return status;
}

/* Unicode's normalization form C. */
static oq_status nfc(oq_span text, oq_buffer *out, oq_error *err) {
    size_t done = 0;
    for (size_t at = 0, marks = 0; at < text.size; at = oq_next_character(text, at)) {
        int32_t code;
        utf8proc_iterate((const uint8_t *)text.data + at, (utf8proc_ssize_t)(text.size - at), &code);
        utf8proc_category_t category = utf8proc_category(code);
        marks = category >= UTF8PROC_CATEGORY_MN && category <= UTF8PROC_CATEGORY_ME ? marks + 1 : 0;
        if (marks > MOST_MARKS)
            return OQ_FAIL(err, OQ_ERR_INPUT,
                           "the text has more than %d combining marks in a row, such as U+%04X, which is too many to "
                           "normalize; take them out",
                           MOST_MARKS, (unsigned)code);
        if (code == 0x11a7) { /* it combines with nothing, but utf8proc 2.8 drops it after a Hangul syllable */
            OQ_TRY(compose(oq_span_slice(text, done, at), out, err));
            done = at;
        }
    }
    return compose(oq_span_slice(text, done, text.size), out, err);
}

static oq_status prepend(const oq_stage *stage, oq_piece piece, oq_buffer *out, oq_error *err) {
    oq_span prefix = {stage->content.data, stage->content.size};
    if ((piece.first || !stage->first_only) && !(stage->if_absent && oq_span_starts_with(piece.text, prefix)))
        OQ_TRY(oq_buffer_append(out, prefix.data, prefix.size, err));
    return oq_buffer_append(out, piece.text.data, piece.text.size, err);
}

static oq_status check_growth(const oq_stage *stage, const oq_meter *meter, oq_error *err) {
    if (stage->written + stage->rewritten.size > FREE_BYTES + MOST_GROWTH * meter->text_bytes)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED,
                       "stages that make the text more than %d times as long are not supported", MOST_GROWTH);
    return OQ_OK;
}

static oq_status replace(const oq_stage *stage, oq_span text, oq_meter *meter, oq_buffer *out, oq_error *err) {
    for (oq_match match = {0};;) {
        size_t copied = match.end;
        OQ_TRY(oq_pattern_next(stage->pattern, text, meter, &match, err));
        OQ_TRY(oq_buffer_append(out, text.data + copied, match.start - copied, err));
        if (!match.found)
            return OQ_OK;
        OQ_TRY(oq_buffer_append(out, stage->content.data, stage->content.size, err));
        OQ_TRY(check_growth(stage, meter, err));
    }
}

/* Bytes that print as Latin-1 stand for themselves. The others (0-32, 127-160 and 173) are U+0100 onward. */
static unsigned character_for_byte(unsigned byte) {
    if (byte <= 32)
        return 256 + byte;
    if (byte >= 127 && byte <= 160)
        return 256 + 33 + (byte - 127);
    return byte == 173 ? 256 + 33 + 34 : byte;
}

int oq_byte_for_character(unsigned code) {
    for (unsigned byte = 0; byte < 256; byte++)
        if (character_for_byte(byte) == code)
            return (int)byte;
    return -1;
}

static oq_status spell_bytes(oq_span text, oq_buffer *out, oq_error *err) {
    OQ_TRY(oq_buffer_reserve(out, 2 * text.size, err));
    for (size_t i = 0; i < text.size; i++) {
        unsigned code = character_for_byte((uint8_t)text.data[i]);
        if (code >= 0x80)
            out->data[out->size++] = (char)(0xc0 | code >> 6);
        out->data[out->size++] = (char)(code >= 0x80 ? 0x80 | (code & 0x3f) : code);
    }
    return OQ_OK;
}

static oq_status rewrite(oq_stage *stage, oq_piece piece, oq_meter *meter, oq_error *err) {
    oq_buffer *out = &stage->rewritten;
    out->size = 0;
    switch (stage->kind) {
    case OQ_STAGE_NFC:
        return nfc(piece.text, out, err);
    case OQ_STAGE_PREPEND:
        return prepend(stage, piece, out, err);
    case OQ_STAGE_REPLACE:
        return replace(stage, piece.text, meter, out, err);
    default:
        return spell_bytes(piece.text, out, err);
    }
}

static oq_status send(const route *ahead, oq_piece piece, oq_error *err);

/* A split sees its piece as a row of segments, delimiters and not. It holds each back until it knows whether the next
 * one joins it. */
typedef struct {
    const route *ahead;
    oq_piece whole;
    oq_split_behavior behavior;
    size_t held_start, held_end;
    bool after_delimiter;
} splitter;

static bool joins_previous(const splitter *s, bool delimiter) {
    switch (s->behavior) {
    case OQ_SPLIT_MERGED_WITH_PREVIOUS:
        return delimiter && !s->after_delimiter;
    case OQ_SPLIT_MERGED_WITH_NEXT:
        return s->after_delimiter && !delimiter;
    case OQ_SPLIT_CONTIGUOUS:
        return delimiter == s->after_delimiter;
    default:
        return false;
    }
}

static oq_status send_held(const splitter *s, oq_error *err) {
    return send(s->ahead, oq_piece_slice(s->whole, s->held_start, s->held_end), err);
}

static oq_status take_segment(splitter *s, size_t end, bool delimiter, oq_error *err) {
    if (!joins_previous(s, delimiter)) {
        OQ_TRY(send_held(s, err));
        s->held_start = delimiter && s->behavior == OQ_SPLIT_REMOVED ? end : s->held_end;
    }
    s->held_end = end;
    s->after_delimiter = delimiter;
    return OQ_OK;
}

static oq_status split(const oq_stage *stage, oq_piece piece, const route *ahead, oq_error *err) {
    splitter s = {.ahead = ahead, .whole = piece, .behavior = stage->behavior};
    for (oq_match match = {0};;) {
        OQ_TRY(oq_pattern_next(stage->pattern, piece.text, ahead->meter, &match, err));
        if (match.start > s.held_end)
            OQ_TRY(take_segment(&s, match.start, stage->invert, err));
        if (!match.found)
            return send_held(&s, err);
        OQ_TRY(take_segment(&s, match.end, !stage->invert, err));
    }
}

static oq_status send(const route *ahead, oq_piece piece, oq_error *err) {
    if (!piece.text.size)
        return OQ_OK;
    if (!ahead->count)
        return ahead->sink(ahead->context, piece, err);
    oq_stage *stage = ahead->stages;
    route rest = {stage + 1, ahead->count - 1, ahead->sink, ahead->context, ahead->meter};
    if (stage->kind == OQ_STAGE_SPLIT)
        return split(stage, piece, &rest, err);
    OQ_TRY(rewrite(stage, piece, ahead->meter, err));
    OQ_TRY(check_growth(stage, ahead->meter, err));
    stage->written += stage->rewritten.size;
    return send(&rest, (oq_piece){{stage->rewritten.data, stage->rewritten.size}, piece.first}, err);
}

oq_status oq_stages_run(oq_stages *stages, oq_piece piece, oq_piece_sink *sink, void *context, oq_error *err) {
    stages->meter.text_bytes += piece.text.size;
    return send(&(route){stages->stages, stages->count, sink, context, &stages->meter}, piece, err);
}
