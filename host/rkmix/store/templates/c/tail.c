/* Finishes a split model on the CPU: runs tail.onnx in onnxruntime, on the NPU's outputs. */
#include <onnxruntime_c_api.h>

#include "program.h"

#define CALL(function, ...) do { \
    OrtStatus *status = ort->function(__VA_ARGS__); \
    if (status) errx(NPU_FAILED, "tail.onnx failed: %s", ort->GetErrorMessage(status)); \
} while (0)

enum { MAPS = COUNT(MODEL_OUTPUTS) };

Output RESULTS[TAIL_OUTPUT_COUNT];

static const OrtApi *ort;
static OrtEnv *environment;
static OrtSession *session;
static OrtAllocator *allocator;
static char *input_names[MAPS], *output_names[TAIL_OUTPUT_COUNT];
static OrtValue *inputs[MAPS], *outputs[TAIL_OUTPUT_COUNT];
static ONNXTensorElementDataType types[TAIL_OUTPUT_COUNT];
static void *data[TAIL_OUTPUT_COUNT];

void tail_open(const void *model, size_t size) {
    OrtSessionOptions *options;
    size_t input_count, output_count;
    if (!(ort = OrtGetApiBase()->GetApi(ORT_API_VERSION)))
        errx(NPU_FAILED, "libonnxruntime.so is older than the header that this was built with");
    CALL(CreateEnv, ORT_LOGGING_LEVEL_FATAL, "tail", &environment);
    CALL(CreateSessionOptions, &options);
    CALL(SetIntraOpNumThreads, options, 1); /* as it was timed */
    CALL(CreateSessionFromArray, environment, model, size, options, &session);
    ort->ReleaseSessionOptions(options);
    CALL(SessionGetInputCount, session, &input_count);
    CALL(SessionGetOutputCount, session, &output_count);
    if (input_count != MAPS || output_count != TAIL_OUTPUT_COUNT)
        errx(BAD_INPUT, "tail.onnx is not the tail that model.h describes. Export it again");
    CALL(GetAllocatorWithDefaultOptions, &allocator);
    for (int i = 0; i < MAPS; i++) {
        const Output *map = &MODEL_OUTPUTS[i];
        int64_t shape[COUNT(map->shape)];
        for (int axis = 0; axis < COUNT(shape); axis++) shape[axis] = map->shape[axis];
        CALL(SessionGetInputName, session, i, allocator, &input_names[i]);
        CALL(CreateTensorAsOrtValue, allocator, shape, map->rank, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &inputs[i]);
    }
    for (int i = 0; i < TAIL_OUTPUT_COUNT; i++) CALL(SessionGetOutputName, session, i, allocator, &output_names[i]);
}

/* As one sample's. After an NMS, the shape depends on the data. */
static void describe(int index) {
    OrtTensorTypeAndShapeInfo *info;
    Output *result = &RESULTS[index];
    int64_t shape[COUNT(result->shape)];
    size_t rank;
    CALL(GetTensorTypeAndShape, outputs[index], &info);
    CALL(GetTensorElementType, info, &types[index]);
    CALL(GetDimensionsCount, info, &rank);
    CALL(GetDimensions, info, shape, COUNT(shape));
    ort->ReleaseTensorTypeAndShapeInfo(info);
    CALL(GetTensorMutableData, outputs[index], &data[index]);
    *result = (Output){TAIL_OUTPUTS[index].name, MIN((int)rank, COUNT(shape)), .count = 1, .run = 1};
    for (int axis = 0, batch_axis = TAIL_OUTPUTS[index].batch_axis; axis < result->rank; axis++) {
        result->count *= result->shape[axis] = shape[axis] / (axis == batch_axis ? BATCH : 1);
        if (axis >= batch_axis) result->run *= result->shape[axis];
    }
}

void tail_run(void) {
    for (int i = 0; i < MAPS; i++) {
        void *values;
        CALL(GetTensorMutableData, inputs[i], &values);
        npu_read(i, 0, MODEL_OUTPUTS[i].count, values);
    }
    for (int i = 0; i < TAIL_OUTPUT_COUNT; i++) ort->ReleaseValue(outputs[i]), outputs[i] = NULL;
    CALL(Run, session, NULL, (const char *const *)input_names, (const OrtValue *const *)inputs, MAPS,
         (const char *const *)output_names, TAIL_OUTPUT_COUNT, outputs);
    for (int i = 0; i < TAIL_OUTPUT_COUNT; i++) describe(i);
}

void tail_read(int output, size_t start, size_t count, float *values) {
    const size_t run = RESULTS[output].run;
#define READ(name, type) case ONNX_TENSOR_ELEMENT_DATA_TYPE_##name: \
    for (size_t i = start; i < start + count; i++) *values++ = ((type *)data[output])[i + i / run * run * (BATCH - 1)]; \
    return;
    switch (types[output]) {
    READ(FLOAT, float)
    READ(DOUBLE, double)
    READ(INT64, int64_t)
    READ(INT32, int32_t)
    READ(INT8, int8_t)
    READ(UINT8, uint8_t)
    READ(BOOL, uint8_t)
    default: errx(NPU_FAILED, "output %s has the unknown type %d", RESULTS[output].name, (int)types[output]);
    }
}

void tail_close(void) {
    for (int i = 0; i < MAPS; i++) ort->ReleaseValue(inputs[i]), allocator->Free(allocator, input_names[i]);
    for (int i = 0; i < TAIL_OUTPUT_COUNT; i++) ort->ReleaseValue(outputs[i]), allocator->Free(allocator, output_names[i]);
    ort->ReleaseSession(session);
    ort->ReleaseEnv(environment);
}
