#include "lib/run/head.h"

#include "kernels/sizes.h"

#define STRIP_ROWS ((size_t)1024)

void oq_head_lay_out(oq_head *head, oq_device *device, const oq_checkpoint *checkpoint, const oq_head *lender,
                     size_t tokens, oq_arena *arena) {
    size_t width = checkpoint->model.architecture.width, vocabulary = checkpoint->model.architecture.vocabulary;
    size_t operand_size = oq_float_size(device->compute_type);
    *head = (oq_head){.device = device, .checkpoint = checkpoint, .width = width, .vocabulary = vocabulary};
    head->borrows_weight = lender != NULL;
    head->weight = lender ? lender->weight : oq_take(arena, vocabulary * width, operand_size);
    head->strip = lender ? NULL : oq_take(arena, smaller(STRIP_ROWS, vocabulary) * width, sizeof(float));
    head->gain = oq_take(arena, width, sizeof(float));
    head->bias = checkpoint->final_bias ? oq_take(arena, width, sizeof(float)) : NULL;
    head->normed = oq_take(arena, tokens * width, operand_size);
    head->logits = oq_take(arena, tokens * vocabulary, sizeof(float));
}

static void upload_weight(const oq_head *head) {
    oq_device *device = head->device;
    const oq_tensor *tensor = head->checkpoint->head;
    oq_fake_quant_op convert = {
        .columns = head->width, .original = head->strip, .original_type = oq_tensor_type(tensor)};
    size_t row_bytes = head->width * oq_float_size(convert.original_type);
    for (size_t row = 0; row < head->vocabulary; row += convert.rows) {
        convert.rows = smaller(STRIP_ROWS, head->vocabulary - row);
        convert.temp_weight = oq_offset(head->weight, row * head->width * oq_float_size(device->compute_type));
        device->ops->upload(device, head->strip, tensor->data + row * row_bytes, convert.rows * row_bytes);
        device->ops->fake_quant_forward(device, &convert);
        oq_release_pages(tensor->data + row * row_bytes, convert.rows * row_bytes);
    }
}

static void upload_vector(oq_device *device, const oq_tensor *tensor, float *to) {
    float part[1024];
    oq_float_type type = oq_tensor_type(tensor);
    for (size_t done = 0, total = tensor->shape.sizes[0]; done < total; done += OQ_COUNT(part)) {
        size_t count = smaller(OQ_COUNT(part), total - done);
        oq_convert_floats(part, OQ_F32, tensor->data + done * oq_float_size(type), type, count);
        device->ops->upload(device, to + done, part, count * sizeof(float));
    }
}

void oq_head_load(const oq_head *head) {
    if (!head->borrows_weight)
        upload_weight(head);
    upload_vector(head->device, head->checkpoint->final_gain, head->gain);
    if (head->bias)
        upload_vector(head->device, head->checkpoint->final_bias, head->bias);
}

static oq_norm_op norm_op(const oq_head *head, const float *hidden, size_t tokens) {
    const oq_model *model = &head->checkpoint->model;
    return (oq_norm_op){.tokens = tokens,
                        .width = head->width,
                        .centered = model->family->layer_norm,
                        .epsilon = model->architecture.epsilon,
                        .x = hidden,
                        .gain = head->gain,
                        .bias = head->bias,
                        .y = head->normed};
}

static oq_linear_op linear_op(const oq_head *head, size_t tokens) {
    return (oq_linear_op){.tokens = tokens,
                          .inputs = head->width,
                          .outputs = head->vocabulary,
                          .x = head->normed,
                          .weight = head->weight,
                          .wide_y = head->logits};
}

void oq_head_forward(const oq_head *head, const float *hidden, size_t tokens) {
    oq_norm_op norm = norm_op(head, hidden, tokens);
    oq_linear_op linear = linear_op(head, tokens);
    head->device->ops->norm_forward(head->device, &norm);
    head->device->ops->linear_forward(head->device, &linear);
}

/* The weight does not learn, so the norm's output is no longer needed, and its gradient takes its place. */
void oq_head_backward(const oq_head *head, const float *hidden, size_t tokens, const oq_operand *d_logits,
                      float *d_hidden, float *d_gain) {
    oq_norm_op norm = norm_op(head, hidden, tokens);
    oq_linear_op linear = linear_op(head, tokens);
    linear.d_y = d_logits;
    norm.d_y = linear.d_x = head->normed;
    norm.d_x = d_hidden;
    norm.d_gain = d_gain;
    head->device->ops->linear_backward(head->device, &linear);
    head->device->ops->norm_backward(head->device, &norm);
}
