/* Runs the model in the mode that was measured: ZERO_COPY, RAW_OUTPUTS and CORE_MASK. */
#include <math.h>
#include <string.h>

#include "program.h"

#define CALL(function, ...) do { \
    int status = function(__VA_ARGS__); \
    if (status < 0) errx(NPU_FAILED, #function " failed (%d)", status); \
} while (0)

#ifdef __aarch64__
#define HALF __fp16
#else
#define HALF _Float16
#endif

typedef struct { rknn_tensor_attr attr; rknn_tensor_mem *memory; char *data; } Tensor;

static rknn_context context;
static Tensor inputs[COUNT(INPUTS)], outputs[COUNT(MODEL_OUTPUTS)];

static void query(Tensor *tensor, int what, int index) {
    tensor->attr = (rknn_tensor_attr){.index = index};
    CALL(rknn_query, context, what, &tensor->attr, sizeof tensor->attr);
}

static void attach(Tensor *tensor, size_t bytes) {
    bytes = MAX(bytes, tensor->attr.size_with_stride);
    if (!ZERO_COPY) {
        tensor->data = allocate(bytes, 1);
    } else {
        if (!(tensor->memory = rknn_create_mem(context, bytes))) errx(NPU_FAILED, "no NPU memory");
        tensor->data = memset(tensor->memory->virt_addr, 0, bytes);
        CALL(rknn_set_io_mem, context, tensor->memory, &tensor->attr);
    }
    tensor->attr.size = bytes;
}

static int rows_of(const Input *input) { return input->value ? 1 : BATCH; }

/* In the NPU's own buffer, a row of pixels may be longer than the picture's. */
static size_t row_stride(int index) {
    const rknn_tensor_attr *attr = &inputs[index].attr;
    return MAX((size_t)INPUTS[index].shape[2], ZERO_COPY && attr->fmt == RKNN_TENSOR_NHWC ? attr->w_stride : 0);
}

static void open_input(int index) {
    const Input *input = &INPUTS[index];
    rknn_tensor_attr *attr = &inputs[index].attr;
    query(&inputs[index], ZERO_COPY ? RKNN_QUERY_NATIVE_INPUT_ATTR : RKNN_QUERY_INPUT_ATTR, index);
    if (attr->fmt == RKNN_TENSOR_NC1HWC2) query(&inputs[index], RKNN_QUERY_INPUT_ATTR, index);
    /* With zero-copy, only these types are converted from NHWC. */
    int converts = !ZERO_COPY || attr->type == RKNN_TENSOR_INT8 || attr->type == RKNN_TENSOR_FLOAT16;
    size_t count = input->count * rows_of(input);
    if (input->rank == 4 && attr->fmt != RKNN_TENSOR_UNDEFINED && converts) attr->fmt = RKNN_TENSOR_NHWC;
    if (input->rank == 4) count = count / input->shape[2] * row_stride(index);
    if (!converts && (int)attr->type != input->type)
        errx(NPU_FAILED, "zero-copy cannot convert input '%s'. Set ZERO_COPY to 0 in model.h", input->name);
    attr->type = input->type, attr->pass_through = 0;
    attach(&inputs[index], count * input->item_bytes);
}

static void open_output(int index) {
    rknn_tensor_attr *attr = &outputs[index].attr;
    query(&outputs[index], RKNN_QUERY_OUTPUT_ATTR, index);
    if (attr->n_elems != MODEL_OUTPUTS[index].count * NPU_OUTPUT_BATCH)
        errx(BAD_INPUT, "model.rknn is not the model that model.h describes. Export it again");
    int converts = !ZERO_COPY || attr->type == RKNN_TENSOR_INT8 || attr->type == RKNN_TENSOR_FLOAT16;
    if (!RAW_OUTPUTS && converts) {
        attr->type = RKNN_TENSOR_FLOAT32;
        attach(&outputs[index], attr->n_elems * sizeof(float));
        return;
    }
    if (ZERO_COPY) query(&outputs[index], RKNN_QUERY_NATIVE_OUTPUT_ATTR, index);
    attach(&outputs[index], attr->size);
}

void npu_open(void *model, size_t size) {
    rknn_input_output_num counts;
    CALL(rknn_init, &context, model, size, 0, NULL);
    if (CORE_MASK) CALL(rknn_set_core_mask, context, CORE_MASK);
    CALL(rknn_query, context, RKNN_QUERY_IN_OUT_NUM, &counts, sizeof counts);
    if (counts.n_input != COUNT(inputs) || counts.n_output != COUNT(outputs))
        errx(BAD_INPUT, "model.rknn is not the model that model.h describes. Export it again");
    for (int i = 0; i < COUNT(inputs); i++) open_input(i);
    for (int i = 0; i < COUNT(outputs); i++) open_output(i);
}

static void place_input(int index, const char *from) {
    const Input *input = &INPUTS[index];
    size_t item = input->item_bytes, bytes = input->count * item;
    size_t width = input->shape[2], channels = input->shape[3], plane = input->shape[1] * width;
    char *to = inputs[index].data;
    for (int row = 0; row < rows_of(input); row++) {
        if (input->rank != 4) {
            memcpy(to + row * bytes, from, bytes);
        } else if (inputs[index].attr.fmt == RKNN_TENSOR_NHWC) {
            size_t line = width * channels * item, stride = row_stride(index) * channels * item;
            for (size_t at = 0; at < bytes; at += line, to += stride) memcpy(to, from + at, line);
        } else {
            for (size_t at = 0; at < input->count; at++, to += item) {
                size_t channel = at / plane % channels, pixel = at / plane / channels * plane + at % plane;
                memcpy(to, from + (pixel * channels + channel) * item, item);
            }
        }
    }
}

void npu_run(void *const given[]) {
    rknn_input sent[COUNT(inputs)];
    rknn_output wanted[COUNT(outputs)];
    for (int i = 0; i < COUNT(inputs); i++) {
        const rknn_tensor_attr *attr = &inputs[i].attr;
        size_t bytes = INPUTS[i].count * INPUTS[i].item_bytes * rows_of(&INPUTS[i]);
        int is_ready = !ZERO_COPY && BATCH == 1 && (INPUTS[i].rank != 4 || attr->fmt == RKNN_TENSOR_NHWC);
        if (!is_ready) place_input(i, given[i]);
        sent[i] = (rknn_input){i, is_ready ? given[i] : inputs[i].data, bytes, 0, attr->type, attr->fmt};
    }
    if (!ZERO_COPY) CALL(rknn_inputs_set, context, COUNT(sent), sent);
    CALL(rknn_run, context, NULL); /* it flushes the caches of bound buffers itself */
    if (ZERO_COPY) return;
    for (int i = 0; i < COUNT(outputs); i++)
        wanted[i] = (rknn_output){!RAW_OUTPUTS, 1, i, outputs[i].data, outputs[i].attr.size};
    CALL(rknn_outputs_get, context, COUNT(wanted), wanted, NULL);
    CALL(rknn_outputs_release, context, COUNT(wanted), wanted);
}

static void dequantize(const Tensor *tensor, size_t first, size_t step, size_t count, float *values) {
    const rknn_tensor_attr *attr = &tensor->attr;
    int is_fixed_point = attr->qnt_type == RKNN_TENSOR_QNT_DFP;
    int is_affine = attr->qnt_type != RKNN_TENSOR_QNT_NONE && !is_fixed_point;
    float scale = is_affine ? attr->scale : is_fixed_point ? ldexpf(1, -attr->fl) : 1;
    float zero = is_affine ? attr->zp : 0;
#define READ(name, type, expression) case name: \
    for (size_t i = 0; i < count; i++) { \
        float raw = ((const type *)tensor->data)[first + i * step]; \
        values[i] = expression; \
    } \
    return;
    switch (attr->type) {
    READ(RKNN_TENSOR_FLOAT32, float, raw)
    READ(RKNN_TENSOR_FLOAT16, HALF, raw)
    READ(RKNN_TENSOR_INT8, int8_t, (raw - zero) * scale)
    READ(RKNN_TENSOR_UINT8, uint8_t, (raw - zero) * scale)
    READ(RKNN_TENSOR_INT16, int16_t, (raw - zero) * scale)
    READ(RKNN_TENSOR_INT32, int32_t, raw)
    READ(RKNN_TENSOR_INT64, int64_t, raw)
    READ(RKNN_TENSOR_BOOL, uint8_t, raw)
    default: errx(NPU_FAILED, "output '%s' has the unknown type %d", attr->name, (int)attr->type);
    }
}

/* Only what is read is converted, so a decoder that skips most boxes pays for none of them. */
void npu_read(int output, size_t start, size_t count, float *values) {
    const Tensor *tensor = &outputs[output];
    const uint32_t *dims = tensor->attr.dims;
    const Output *shape = &MODEL_OUTPUTS[output];
    while (count) {
        size_t at = start / shape->run * shape->run * NPU_OUTPUT_BATCH + start % shape->run, step = 1;
        size_t length = MIN(count, shape->run - start % shape->run);
        int is_blocked = tensor->attr.fmt == RKNN_TENSOR_NC1HWC2;
        if (is_blocked || (ZERO_COPY && tensor->attr.fmt == RKNN_TENSOR_NHWC)) {
            /* Channels lie side by side, in blocks of `step`. */
            size_t plane = is_blocked ? dims[2] * dims[3] : dims[1] * dims[2];
            size_t channels = shape->count * NPU_OUTPUT_BATCH / dims[0] / plane, blocks = is_blocked ? dims[1] : 1;
            size_t item = at / plane / channels, channel = at / plane % channels, cell = at % plane;
            step = dims[is_blocked ? 4 : 3];
            length = MIN(length, plane - cell);
            at = ((item * blocks + channel / step) * plane + cell) * step + channel % step;
        }
        dequantize(tensor, at, step, length, values);
        start += length, count -= length, values += length;
    }
}

static void release(Tensor *tensor) {
    if (tensor->memory) rknn_destroy_mem(context, tensor->memory);
    else free(tensor->data);
}

void npu_close(void) {
    for (int i = 0; i < COUNT(inputs); i++) release(&inputs[i]);
    for (int i = 0; i < COUNT(outputs); i++) release(&outputs[i]);
    rknn_destroy(context);
}
