#include "lib/io/pickle.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* Enough for some 100,000 tensors. A step makes one value at most and nothing recurses, so this bounds it all. */
    MAX_STEPS = 1 << 22,
    HIGHEST_PROTOCOL = 5,
    LONGEST_NAME_PART = 120,
};

typedef enum {
    CHECK_PROTOCOL,
    SKIP,
    STOP,
    MARK,
    CONSTANT,
    UNSIGNED,
    SIGNED,
    LONG,
    REAL,
    TEXT,
    TUPLE,
    ADD_ITEMS,
    PUT,
    MEMOIZE,
    GET,
    GLOBAL,
    STACK_GLOBAL,
    REDUCE,
    BUILD,
    PERSISTENT,
} action;

enum { TO_MARK = -1 };

typedef struct {
    const char *name;
    action action;
    unsigned argument_bytes; /* a little-endian number that follows the opcode */
    oq_pickle_kind kind;
    int number; /* a constant, or how many values to take from the stack */
} opcode;

static const opcode opcodes[256] = {
    [0x80] = {"PROTO", .action = CHECK_PROTOCOL, .argument_bytes = 1},
    [0x95] = {"FRAME", .action = SKIP, .argument_bytes = 8},
    ['.'] = {"STOP", .action = STOP},
    ['('] = {"MARK", .action = MARK},
    ['N'] = {"NONE", .action = CONSTANT, .kind = OQ_PICKLE_NONE},
    [0x88] = {"NEWTRUE", .action = CONSTANT, .kind = OQ_PICKLE_BOOL, .number = 1},
    [0x89] = {"NEWFALSE", .action = CONSTANT, .kind = OQ_PICKLE_BOOL},
    [']'] = {"EMPTY_LIST", .action = CONSTANT, .kind = OQ_PICKLE_LIST},
    ['}'] = {"EMPTY_DICT", .action = CONSTANT, .kind = OQ_PICKLE_DICT},
    ['K'] = {"BININT1", .action = UNSIGNED, .argument_bytes = 1},
    ['M'] = {"BININT2", .action = UNSIGNED, .argument_bytes = 2},
    ['J'] = {"BININT", .action = SIGNED, .argument_bytes = 4},
    [0x8a] = {"LONG1", .action = LONG, .argument_bytes = 1},
    ['G'] = {"BINFLOAT", .action = REAL},
    [0x8c] = {"SHORT_BINUNICODE", .action = TEXT, .argument_bytes = 1},
    ['X'] = {"BINUNICODE", .action = TEXT, .argument_bytes = 4},
    ['U'] = {"SHORT_BINSTRING", .action = TEXT, .argument_bytes = 1},
    ['T'] = {"BINSTRING", .action = TEXT, .argument_bytes = 4},
    [')'] = {"EMPTY_TUPLE", .action = TUPLE},
    [0x85] = {"TUPLE1", .action = TUPLE, .number = 1},
    [0x86] = {"TUPLE2", .action = TUPLE, .number = 2},
    [0x87] = {"TUPLE3", .action = TUPLE, .number = 3},
    ['t'] = {"TUPLE", .action = TUPLE, .number = TO_MARK},
    ['a'] = {"APPEND", .action = ADD_ITEMS, .kind = OQ_PICKLE_LIST, .number = 1},
    ['e'] = {"APPENDS", .action = ADD_ITEMS, .kind = OQ_PICKLE_LIST, .number = TO_MARK},
    ['s'] = {"SETITEM", .action = ADD_ITEMS, .kind = OQ_PICKLE_DICT, .number = 2},
    ['u'] = {"SETITEMS", .action = ADD_ITEMS, .kind = OQ_PICKLE_DICT, .number = TO_MARK},
    ['q'] = {"BINPUT", .action = PUT, .argument_bytes = 1},
    ['r'] = {"LONG_BINPUT", .action = PUT, .argument_bytes = 4},
    [0x94] = {"MEMOIZE", .action = MEMOIZE},
    ['h'] = {"BINGET", .action = GET, .argument_bytes = 1},
    ['j'] = {"LONG_BINGET", .action = GET, .argument_bytes = 4},
    ['c'] = {"GLOBAL", .action = GLOBAL},
    [0x93] = {"STACK_GLOBAL", .action = STACK_GLOBAL},
    ['R'] = {"REDUCE", .action = REDUCE},
    ['b'] = {"BUILD", .action = BUILD},
    ['Q'] = {"BINPERSID", .action = PERSISTENT},
};

static const char *const refused_opcodes[256] = {
    ['0'] = "POP",
    ['1'] = "POP_MARK",
    ['2'] = "DUP",
    ['B'] = "BINBYTES",
    ['C'] = "SHORT_BINBYTES",
    ['F'] = "FLOAT",
    ['I'] = "INT",
    ['L'] = "LONG",
    ['P'] = "PERSID",
    ['S'] = "STRING",
    ['V'] = "UNICODE",
    ['d'] = "DICT",
    ['g'] = "GET",
    ['i'] = "INST",
    ['l'] = "LIST",
    ['o'] = "OBJ",
    ['p'] = "PUT",
    [0x81] = "NEWOBJ",
    [0x82] = "EXT1",
    [0x83] = "EXT2",
    [0x84] = "EXT4",
    [0x8b] = "LONG4",
    [0x8d] = "BINUNICODE8",
    [0x8e] = "BINBYTES8",
    [0x8f] = "EMPTY_SET",
    [0x90] = "ADDITEMS",
    [0x91] = "FROZENSET",
    [0x92] = "NEWOBJ_EX",
    [0x96] = "BYTEARRAY8",
    [0x97] = "NEXT_BUFFER",
    [0x98] = "READONLY_BUFFER",
};

#define ONLY_TENSORS                                                                                                   \
    "; omniq runs nothing from a pickle and reads only a state_dict of plain tensors, so get the weights as "          \
    "safetensors"

typedef struct {
    oq_pickle *pickle;
    const uint8_t *data;
    size_t size, position, steps;
    const opcode *opcode;
    oq_pickle_items stack; /* a mark is NULL */
    oq_pickle_items memo;
    oq_pickle_globals *globals;
    const char *path;
    oq_error *err;
} machine;

static oq_status malformed(const machine *m) {
    return OQ_FAIL(m->err, OQ_ERR_INPUT,
                   "%s is damaged: its pickle has a misplaced %s before byte %zu; download it again", m->path,
                   m->opcode->name, m->position);
}

static oq_status take(machine *m, uint64_t length, const uint8_t **bytes) {
    if (length > m->size - m->position)
        return OQ_FAIL(m->err, OQ_ERR_INPUT, "%s is truncated within its pickle; download it again", m->path);
    *bytes = m->data + m->position;
    m->position += length;
    return OQ_OK;
}

static oq_status append(oq_pickle_items *items, oq_pickle_value *value, oq_error *err) {
    if (items->count == items->capacity) {
        size_t capacity = 2 * items->capacity + 2;
        oq_pickle_value **grown = reallocarray(items->at, capacity, sizeof(oq_pickle_value *));
        if (!grown)
            return OQ_NO_MEMORY(err);
        items->at = grown;
        items->capacity = capacity;
    }
    items->at[items->count++] = value;
    return OQ_OK;
}

/* Takes over the value's items, also on failure. */
static oq_status push_new(machine *m, oq_pickle_value contents) {
    oq_pickle_value *value = malloc(sizeof *value);
    if (!value || append(&m->pickle->values, value, m->err) != OQ_OK) {
        free(contents.items.at);
        free(value);
        return OQ_NO_MEMORY(m->err);
    }
    *value = contents;
    return append(&m->stack, value, m->err);
}

/* The top of the stack is at depth 0. NULL for a mark, and below the bottom. */
static oq_pickle_value *peek(const machine *m, size_t depth) {
    return depth < m->stack.count ? m->stack.at[m->stack.count - 1 - depth] : NULL;
}

static oq_status push_integer(machine *m, int64_t integer) {
    return push_new(m, (oq_pickle_value){.kind = OQ_PICKLE_INTEGER, .integer = integer});
}

static oq_status push_bytes(machine *m, oq_pickle_kind kind, uint64_t length) {
    const uint8_t *bytes;
    OQ_TRY(take(m, length, &bytes));
    return push_new(m, (oq_pickle_value){.kind = kind, .bytes = bytes, .length = length});
}

static oq_status push_long(machine *m, uint64_t length) {
    if (length > sizeof(int64_t))
        return push_bytes(m, OQ_PICKLE_BIG_INTEGER, length);
    const uint8_t *bytes;
    OQ_TRY(take(m, length, &bytes));
    int64_t integer = length && bytes[length - 1] >= 0x80 ? -1 : 0;
    memcpy(&integer, bytes, length);
    return push_integer(m, integer);
}

/* How many values the opcode takes, and how many places of the stack they fill together with any mark. */
static oq_status count_operands(const machine *m, size_t *count, size_t *places) {
    bool marked = m->opcode->number == TO_MARK;
    size_t wanted = marked ? SIZE_MAX : (size_t)m->opcode->number;
    for (*count = 0; *count < wanted && peek(m, *count);)
        ++*count;
    *places = *count + marked;
    return (marked ? *places <= m->stack.count : *count == wanted) ? OQ_OK : malformed(m);
}

static oq_status move_operands(machine *m, size_t count, size_t places, oq_pickle_items *to) {
    while (count--)
        OQ_TRY(append(to, peek(m, count), m->err));
    m->stack.count -= places;
    return OQ_OK;
}

static oq_status make_tuple(machine *m) {
    size_t count, places;
    OQ_TRY(count_operands(m, &count, &places));
    oq_pickle_value tuple = {.kind = OQ_PICKLE_TUPLE};
    oq_status status = move_operands(m, count, places, &tuple.items);
    if (status == OQ_OK)
        return push_new(m, tuple);
    free(tuple.items.at);
    return status;
}

static oq_status add_items(machine *m) {
    size_t count, places;
    OQ_TRY(count_operands(m, &count, &places));
    oq_pickle_value *target = peek(m, places);
    bool pairs = m->opcode->kind == OQ_PICKLE_DICT;
    if (!(oq_pickle_is(target, m->opcode->kind) || (pairs && oq_pickle_is(target, OQ_PICKLE_CALL))) ||
        (pairs && count % 2))
        return malformed(m);
    return move_operands(m, count, places, &target->items);
}

/* Python numbers the memo's entries in order, so a far index is damage, and must not cost memory. */
static oq_status remember(machine *m, uint64_t index) {
    if (!peek(m, 0) || index > m->steps)
        return malformed(m);
    while (m->memo.count <= index)
        OQ_TRY(append(&m->memo, NULL, m->err));
    m->memo.at[index] = peek(m, 0);
    return OQ_OK;
}

/* The name goes into a message, so it is cut short and made printable. */
static char *put_name_part(char *to, const oq_pickle_value *part) {
    for (size_t i = 0; i < part->length && i < LONGEST_NAME_PART; i++)
        *to++ = (char)(part->bytes[i] >= ' ' && part->bytes[i] <= '~' ? part->bytes[i] : '?');
    return to;
}

static oq_status push_global(machine *m, const oq_pickle_value *module, const oq_pickle_value *member) {
    char name[2 * LONGEST_NAME_PART + 2];
    char *dot = put_name_part(name, module);
    *dot = '.';
    *put_name_part(dot + 1, member) = '\0';
    int global = m->globals(name);
    if (global < 0)
        return OQ_FAIL(m->err, OQ_ERR_UNSUPPORTED, "%s: its pickle names %s" ONLY_TENSORS, m->path, name);
    return push_new(m, (oq_pickle_value){.kind = OQ_PICKLE_GLOBAL, .integer = global});
}

static oq_status take_line(machine *m, oq_pickle_value *line) {
    const uint8_t *start = m->data + m->position, *end = memchr(start, '\n', m->size - m->position);
    line->length = end ? (size_t)(end - start) : m->size;
    return take(m, line->length + 1, &line->bytes);
}

static oq_status read_global(machine *m) {
    oq_pickle_value module, member;
    OQ_TRY(take_line(m, &module));
    OQ_TRY(take_line(m, &member));
    return push_global(m, &module, &member);
}

static oq_status perform(machine *m, uint64_t argument) {
    oq_pickle_value *top = peek(m, 0), *second = peek(m, 1);
    switch (m->opcode->action) {
    case CHECK_PROTOCOL:
        if (argument > HIGHEST_PROTOCOL)
            return OQ_FAIL(m->err, OQ_ERR_UNSUPPORTED, "%s: its pickle has protocol %u, and omniq reads 2 to %d",
                           m->path, (unsigned)argument, HIGHEST_PROTOCOL);
        return OQ_OK;
    case SKIP:
        return OQ_OK;
    case STOP:
        m->pickle->root = top;
        m->pickle->length = m->position;
        return top && m->stack.count == 1 ? OQ_OK : malformed(m);
    case MARK:
        return append(&m->stack, NULL, m->err);
    case CONSTANT:
        return push_new(m, (oq_pickle_value){.kind = m->opcode->kind, .integer = m->opcode->number});
    case UNSIGNED:
        return push_integer(m, (int64_t)argument);
    case SIGNED:
        return push_integer(m, (int32_t)argument);
    case LONG:
        return push_long(m, argument);
    case REAL:
        return push_bytes(m, OQ_PICKLE_REAL, sizeof(double));
    case TEXT:
        return push_bytes(m, OQ_PICKLE_TEXT, argument);
    case TUPLE:
        return make_tuple(m);
    case ADD_ITEMS:
        return add_items(m);
    case PUT:
        return remember(m, argument);
    case MEMOIZE:
        return remember(m, m->memo.count);
    case GET:
        if (argument >= m->memo.count || !m->memo.at[argument])
            break;
        return append(&m->stack, m->memo.at[argument], m->err);
    case GLOBAL:
        return read_global(m);
    case STACK_GLOBAL:
        if (!oq_pickle_is(second, OQ_PICKLE_TEXT) || !oq_pickle_is(top, OQ_PICKLE_TEXT))
            break;
        m->stack.count -= 2;
        return push_global(m, second, top);
    case REDUCE:
        if (!oq_pickle_is(second, OQ_PICKLE_GLOBAL) || !oq_pickle_is(top, OQ_PICKLE_TUPLE))
            break;
        m->stack.count -= 2;
        return push_new(m, (oq_pickle_value){.kind = OQ_PICKLE_CALL, .integer = second->integer, .inner = top});
    case BUILD:
        if (!top || !oq_pickle_is(second, OQ_PICKLE_CALL))
            break;
        m->stack.count--;
        second->has_state = true;
        return OQ_OK;
    case PERSISTENT:
        if (!top)
            break;
        m->stack.count--;
        return push_new(m, (oq_pickle_value){.kind = OQ_PICKLE_PERSISTENT, .inner = top});
    }
    return malformed(m);
}

static oq_status step(machine *m) {
    if (++m->steps > MAX_STEPS)
        return OQ_FAIL(m->err, OQ_ERR_UNSUPPORTED,
                       "%s: its pickle has more than %d opcodes; get the weights in shards, or as safetensors", m->path,
                       MAX_STEPS);
    const uint8_t *code, *bytes;
    OQ_TRY(take(m, 1, &code));
    if (refused_opcodes[*code])
        return OQ_FAIL(m->err, OQ_ERR_UNSUPPORTED, "%s: its pickle uses the opcode %s" ONLY_TENSORS, m->path,
                       refused_opcodes[*code]);
    m->opcode = &opcodes[*code];
    if (!m->opcode->name)
        return OQ_FAIL(m->err, OQ_ERR_INPUT,
                       "%s is damaged: byte %zu of its pickle, 0x%02x, is no opcode; download it again", m->path,
                       m->position - 1, *code);
    uint64_t argument = 0;
    OQ_TRY(take(m, m->opcode->argument_bytes, &bytes));
    memcpy(&argument, bytes, m->opcode->argument_bytes);
    return perform(m, argument);
}

oq_status oq_pickle_read(oq_pickle *pickle, const uint8_t *data, size_t size, oq_pickle_globals *globals,
                         const char *path, oq_error *err) {
    machine m = {.pickle = pickle, .data = data, .size = size, .globals = globals, .path = path, .err = err};
    oq_status status = OQ_OK;
    while (status == OQ_OK && !pickle->root)
        status = step(&m);
    free(m.stack.at);
    free(m.memo.at);
    return status;
}

void oq_pickle_free(oq_pickle *pickle) {
    for (size_t i = 0; i < pickle->values.count; i++) {
        free(pickle->values.at[i]->items.at);
        free(pickle->values.at[i]);
    }
    free(pickle->values.at);
    *pickle = (oq_pickle){0};
}

bool oq_pickle_is(const oq_pickle_value *value, oq_pickle_kind kind) {
    return value && value->kind == kind;
}

const oq_pickle_value *oq_pickle_item(const oq_pickle_value *value, size_t index) {
    return value && index < value->items.count ? value->items.at[index] : NULL;
}
