#include "lib/tokenizer/added_tokens.h"

#include <utf8proc.h>

#include "lib/tokenizer/vocabulary.h"

enum { MOST_NODES = 1 << 22 }; /* one for each byte, but for the starts that tokens share */

/* Links are indexes. The root is node 0, so 0 also means no node. */
typedef struct {
    size_t first_child, next_sibling;
    char byte;
    bool ends_token;
    oq_added_token token;
} node;

static node *nodes_of(const oq_added_tokens *tokens) {
    return (node *)tokens->trie.data;
}

static size_t find_child(const node *nodes, size_t parent, char byte) {
    size_t child = nodes[parent].first_child;
    while (child && nodes[child].byte != byte)
        child = nodes[child].next_sibling;
    return child;
}

oq_status oq_added_tokens_add(oq_added_tokens *tokens, oq_span text, oq_added_token token, oq_error *err) {
    if (!text.size)
        return OQ_OK;
    OQ_TRY(oq_check_token_length(text, err));
    if (tokens->trie.size / sizeof(node) > MOST_NODES)
        return OQ_FAIL(err, OQ_ERR_UNSUPPORTED, "added tokens of more than %d bytes in all are not supported",
                       MOST_NODES);
    if (!tokens->trie.size)
        OQ_TRY(oq_buffer_append(&tokens->trie, &(node){0}, sizeof(node), err));
    size_t at = 0;
    for (size_t i = 0; i < text.size; i++) {
        size_t child = find_child(nodes_of(tokens), at, text.data[i]);
        if (!child) {
            node fresh = {.next_sibling = nodes_of(tokens)[at].first_child, .byte = text.data[i]};
            child = tokens->trie.size / sizeof fresh;
            OQ_TRY(oq_buffer_append(&tokens->trie, &fresh, sizeof fresh, err));
            nodes_of(tokens)[at].first_child = child;
        }
        at = child;
    }
    nodes_of(tokens)[at].ends_token = true;
    nodes_of(tokens)[at].token = token;
    tokens->first_bytes[(uint8_t)text.data[0]] = true;
    return OQ_OK;
}

void oq_added_tokens_free(oq_added_tokens *tokens) {
    oq_buffer_free(&tokens->trie);
    *tokens = (oq_added_tokens){0};
}

/* The longest token that starts at `start`, and its end; or NULL. */
static const oq_added_token *token_at(const oq_added_tokens *tokens, oq_span text, size_t start, size_t *end) {
    if (!tokens->first_bytes[(uint8_t)text.data[start]])
        return NULL;
    const node *nodes = nodes_of(tokens);
    const oq_added_token *longest = NULL;
    for (size_t i = start, at = 0; i < text.size; i++) {
        at = find_child(nodes, at, text.data[i]);
        if (!at)
            break;
        if (nodes[at].ends_token) {
            longest = &nodes[at].token;
            *end = i + 1;
        }
    }
    return longest;
}

static int32_t code_at(oq_span text, size_t at) {
    int32_t code;
    utf8proc_iterate((const uint8_t *)text.data + at, (utf8proc_ssize_t)(text.size - at), &code);
    return code;
}

static bool is_space(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return (code >= '\t' && code <= '\r') || code == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

/* Unicode's \w: letters, marks, decimal and letter numbers, connectors, the two joiners and the enclosed letters. */
static bool is_word(int32_t code) {
    static const int32_t others[][2] = {
        {0x200c, 0x200d}, {0x24b6, 0x24e9}, {0x1f130, 0x1f149}, {0x1f150, 0x1f169}, {0x1f170, 0x1f189}};
    for (size_t i = 0; i < OQ_COUNT(others); i++)
        if (code >= others[i][0] && code <= others[i][1])
            return true;
    utf8proc_category_t category = utf8proc_category(code);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC;
}

static bool touches_word(oq_span text, size_t start, size_t end) {
    return (start > 0 && is_word(code_at(text, oq_previous_character(text, start)))) ||
           (end < text.size && is_word(code_at(text, end)));
}

static size_t space_start(oq_span text, size_t at, size_t limit) {
    while (at > limit && is_space(code_at(text, oq_previous_character(text, at))))
        at = oq_previous_character(text, at);
    return at;
}

static size_t space_end(oq_span text, size_t at) {
    while (at < text.size && is_space(code_at(text, at)))
        at = oq_next_character(text, at);
    return at;
}

oq_status oq_added_tokens_cut(const oq_added_tokens *tokens, oq_piece piece, oq_buffer *ids, oq_piece_sink *sink,
                              void *context, oq_error *err) {
    oq_span text = piece.text;
    size_t done = 0, stripped_to = 0;
    /* As in the tokenizers library, the search goes on from a token's own end, even into space that it swallowed. */
    for (size_t at = 0, end; at < text.size; at = end) {
        end = at + 1;
        const oq_added_token *token = token_at(tokens, text, at, &end);
        if (!token || (token->single_word && touches_word(text, at, end)))
            continue;
        size_t start = token->lstrip ? space_start(text, at, done) : at;
        if (start > done)
            OQ_TRY(sink(context, oq_piece_slice(piece, done, start), err));
        if (token->rstrip && end > stripped_to)
            stripped_to = space_end(text, end);
        size_t reach = token->rstrip ? stripped_to : end;
        if (!token->lstrip || reach > done) /* else an earlier token has swallowed all of this one */
            OQ_TRY(oq_buffer_append(ids, &token->id, sizeof token->id, err));
        done = reach;
    }
    return done < text.size ? sink(context, oq_piece_slice(piece, done, text.size), err) : OQ_OK;
}
