/* What the program's files share. model.h holds this model's figures. */
#pragma once
#include <err.h>
#include <stddef.h>
#include <stdlib.h>

#include "rknn.h"

enum { CHECK_FAILED = 1, BAD_INPUT, NPU_FAILED }; /* exit codes */
enum { NO_PICTURE, STRETCH, CENTER_CROP, LETTERBOX };
enum { OUTPUTS, CLASSES, CLASS_MAP, TABLE, FREE_HEADS, JOINED_HEADS, ANCHORED_HEADS };

typedef struct {
    const char *name, *npy_type;
    int type, item_bytes, rank, shape[8]; /* of one sample; NHWC when 4-D */
    size_t count;
    int resize, is_bgr, pad_value;
    double crop_fraction;
    const double *value; /* a constant, repeated to fill the shape */
    size_t value_count;
} Input;

typedef struct {
    const char *name;
    int rank, shape[8]; /* of one sample; NCHW when 4-D */
    size_t count;
    size_t run; /* in a fixed batch, the samples take turns after this many values */
} Output;

/* An output of tail.onnx, whose shape is known only once it has run. */
typedef struct { const char *name; int batch_axis; } TailOutput;

/* One scale of a detector: the outputs that hold its boxes, its scores, their sums (or -1), and
 * any extras: mask coefficients, keypoints or angles. */
typedef struct { int boxes, scores, sums, extras, anchor_count; float anchors[16][2]; } Head;

/* The values of an output whose index, modulo `period`, lies from `start` to `stop`. */
typedef struct { int output; size_t period, start, stop; double least_norm, tolerance; } Part;

/* Where a picture lies in the model's input. */
typedef struct { int width, height, scaled_width, scaled_height, left, top; } Placement;

#include "model.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

static inline void *allocate(size_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    if (!memory) errx(BAD_INPUT, "out of memory");
    return memory;
}

void npu_open(void *model, size_t size);
void npu_run(void *const inputs[]); /* one sample, which fills every row of a fixed batch */
void npu_read(int output, size_t start, size_t count, float *values); /* in the order of its shape */
void npu_close(void);

void tail_open(const void *model, size_t size);
void tail_run(void); /* after npu_run */
void tail_read(int output, size_t start, size_t count, float *values);
void tail_close(void);

/* What the decoder reads: the outputs of tail.onnx if the result needs it, or else the NPU's. */
#if TAIL_OUTPUT_COUNT
extern Output RESULTS[TAIL_OUTPUT_COUNT];
#define read_result tail_read
#else
#define RESULTS MODEL_OUTPUTS
#define read_result npu_read
#endif

uint8_t *read_picture(const char *path, const Input *input, Placement *placement);
void print_result(const Placement *placement, float min_score, const char *masks_path);
