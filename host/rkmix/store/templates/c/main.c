/* Runs this export on the board's NPU. See ../README.md. */
#include <getopt.h>
#include <libgen.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#include "program.h"

static const char USAGE[] = "give a picture or a .npy file for each input, or --check.\n"
                            "Options: --min-score SCORE, --masks PNG, --export FOLDER";
static const char *folder;

static const char *in_export(const char *format, int number) {
    static char path[4200];
    int length = snprintf(path, 4096, "%s/", folder);
    snprintf(path + MIN(length, 4096), 100, format, number);
    return path;
}

static char *read_file(const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    if (!file || fseek(file, 0, SEEK_END)) err(BAD_INPUT, "%s", path);
    char *content = allocate(*size = ftell(file), 1);
    rewind(file);
    if (fread(content, 1, *size, file) != *size) err(BAD_INPUT, "%s", path);
    fclose(file);
    return content;
}

static int are_one_file(const char *first, const char *second) {
    struct stat a, b;
    return !stat(first, &a) && !stat(second, &b) && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

/* Axes of size 1 may be missing. Any other difference is refused, since nothing is converted. */
static void *read_npy(const char *path, const char *type, int item_bytes, const int *shape, int rank) {
    size_t size, bytes = item_bytes;
    char *content = read_file(path, &size), *cursor = NULL;
    size_t start = size > 10 && !memcmp(content, "\x93NUMPY\1", 7) ? 10 + (uint8_t)content[8] + 256 * (uint8_t)content[9] : size;
    if (start < size) {
        content[start - 1] = 0;
        if (strstr(content + 10, type) && strstr(content + 10, "False")) cursor = strchr(content + 10, '(');
    }
    for (int axis = 0; cursor && axis < rank; axis++) {
        long given = 1;
        while (shape[axis] != 1 && given == 1) given = strtol(cursor + 1, &cursor, 10);
        if (given != shape[axis]) cursor = NULL;
        bytes *= shape[axis];
    }
    if (!cursor || size - start != bytes)
        errx(BAD_INPUT, "%s is not a C-ordered .npy file of the type and shape in the README", path);
    return memmove(content, content + start, bytes);
}

static void *constant(const Input *input) {
    void *data = allocate(input->count, input->item_bytes);
    for (size_t i = 0; i < input->count; i++) {
        double value = input->value[i % input->value_count];
        if (input->type == RKNN_TENSOR_FLOAT32) ((float *)data)[i] = value;
        else if (input->type == RKNN_TENSOR_INT64) ((int64_t *)data)[i] = value;
        else if (input->type == RKNN_TENSOR_INT32) ((int32_t *)data)[i] = value;
        else ((uint8_t *)data)[i] = value;
    }
    return data;
}

static int check(void) {
    int passed = 1;
    for (const Part *part = PARTS; part < PARTS + PART_COUNT; part++) {
        const Output *output = &MODEL_OUTPUTS[part->output];
        float *expected = read_npy(in_export("sample/output%d.npy", part->output), "<f4", 4, output->shape, output->rank);
        float *found = allocate(output->count, sizeof *found);
        double difference = 0, norm = 0;
        npu_read(part->output, 0, output->count, found);
        for (size_t i = 0; i < output->count; i++)
            if (i % part->period >= part->start && i % part->period < part->stop)
                difference += pow(found[i] - expected[i], 2), norm += pow(expected[i], 2);
        double error = sqrt(difference) / fmax(sqrt(norm), part->least_norm);
        printf("output %d: error %.4f, allowed %g\n", part->output, error, part->tolerance);
        passed &= error <= part->tolerance;
        free(expected), free(found);
    }
    puts(passed ? "passed" : "FAILED: compare the board's versions with the README's");
    return passed;
}

int main(int count, char **arguments) {
    static const struct option OPTIONS[] = {{"check", 0, 0, 'c'}, {"min-score", 1, 0, 'm'}, {"masks", 1, 0, 'k'}, {"export", 1, 0, 'e'}, {0}};
    char *program = realpath("/proc/self/exe", NULL), *rest = "", *masks = NULL;
    folder = program ? dirname(dirname(program)) : "..";
    int checks = 0, fed = 0, is_placed = 0;
    float min_score = MIN_SCORE;
    for (int option; (option = getopt_long(count, arguments, "", OPTIONS, NULL)) != -1;) {
        if (option == 'c') checks = 1;
        if (option == 'm') min_score = strtof(optarg, &rest);
        if (option == 'k') masks = optarg;
        if (option == 'e') folder = optarg;
        if (option == '?' || *rest) errx(BAD_INPUT, USAGE);
    }
    for (int i = 0; i < COUNT(INPUTS); i++) fed += !INPUTS[i].value;
    if (count - optind != (checks ? 0 : fed)) errx(BAD_INPUT, USAGE);
    if (checks && !PART_COUNT) errx(BAD_INPUT, "this export has no sample, since its search kept none");
    if (masks && !HAS_MASKS) errx(BAD_INPUT, "--masks needs a model that was scored by its detections' masks");
    for (int i = optind; masks && i < count; i++)
        if (are_one_file(masks, arguments[i])) errx(BAD_INPUT, "an input would be overwritten. Give the result another name");

    void *inputs[COUNT(INPUTS)];
    Placement first, later;
    for (int i = 0, file = 0; i < COUNT(INPUTS); i++) {
        const Input *input = &INPUTS[i];
        if (input->value) {
            inputs[i] = constant(input);
            continue;
        }
        const char *path = checks ? in_export("sample/input%d.npy", file++) : arguments[optind++];
        const char *suffix = strrchr(path, '.');
        if (suffix && !strcasecmp(suffix, ".npy"))
            inputs[i] = read_npy(path, input->npy_type, input->item_bytes, input->shape, input->rank);
        else
            inputs[i] = read_picture(path, input, is_placed++ ? &later : &first);
    }

    size_t size;
    char *model = read_file(in_export("model.rknn", 0), &size);
    npu_open(model, size);
    free(model);
#if TAIL_OUTPUT_COUNT
    model = read_file(in_export("tail.onnx", 0), &size);
    tail_open(model, size);
    free(model);
#endif

    npu_run(inputs); /* an application repeats the steps from here to print_result for each frame */
#if TAIL_OUTPUT_COUNT
    tail_run();
#endif
    if (!checks) print_result(is_placed ? &first : NULL, min_score, masks);

    int passed = !checks || check();
#if TAIL_OUTPUT_COUNT
    tail_close();
#endif
    npu_close();
    for (int i = 0; i < COUNT(INPUTS); i++) free(inputs[i]);
    return passed ? 0 : CHECK_FAILED;
}
