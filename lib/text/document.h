/* Turns the bytes of a file of plain text, JSON or CSV into the text that it stands for. */
#ifndef OQ_TEXT_DOCUMENT_H
#define OQ_TEXT_DOCUMENT_H

#include "lib/text/buffer.h"
#include "lib/text/corpus.h"
#include "lib/text/span.h"

/* Appends UTF-8 with LF line ends to `text`, and sets `has_fields` if that came from records with named fields. */
oq_status oq_append_document(const char *name, oq_span bytes, oq_text_options options, oq_buffer *text,
                             bool *has_fields, oq_error *err);

#endif
