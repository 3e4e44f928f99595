/* Decodes the outputs as they were scored, and prints one JSON object a line.
 * A detector reads the scores first, and works out only the boxes that pass. */
#include <math.h>
#include <png.h>
#include <stdio.h>

#include "program.h"

enum { TOP = 5, BOX_CHANNELS = 64 };
static const float SUM_ROUNDING = 0.01;

/* Where a detection's mask coefficients, keypoints or angle lie. */
typedef struct { int output; size_t first, step; } Extras;
typedef struct { float box[4], score, angle; int label; size_t place; Extras extras; } Detection;

static Detection *found;
static size_t found_count, found_room;

static float value(int output, size_t at) {
    float result;
    read_result(output, at, 1, &result);
    return result;
}

static float *values(int output) {
    float *all = allocate(RESULTS[output].count, sizeof *all);
    read_result(output, 0, RESULTS[output].count, all);
    return all;
}

static float extra(const Detection *each, int index) {
    return value(each->extras.output, each->extras.first + index * each->extras.step);
}

static void print_label(int label) {
    if (label < CLASS_NAME_COUNT) printf("{\"class\": %d, \"name\": %s", label, CLASS_NAMES[label]);
    else printf("{\"class\": %d, \"name\": \"%d\"", label, label);
}

static void print_outputs(void) {
    for (int output = 0; output < COUNT(RESULTS); output++) {
        const Output *each = &RESULTS[output];
        printf("{\"output\": %s, \"shape\": [", each->name);
        for (int i = 0; i < each->rank; i++) printf("%s%d", i ? ", " : "", each->shape[i]);
        printf("], \"first\": [");
        for (size_t i = 0; i < MIN(each->count, 8); i++) printf("%s%.7g", i ? ", " : "", value(output, i));
        puts("]}");
    }
}

static void print_classes(void) {
    int count = RESULTS[SCORED_OUTPUT].count;
    float *scores = values(SCORED_OUTPUT);
    for (int rank = 0; rank < MIN(count, TOP); rank++) {
        int best = 0;
        for (int i = 1; i < count; i++) best = scores[i] > scores[best] ? i : best;
        print_label(best);
        printf(", \"score\": %.7g}\n", scores[best]);
        scores[best] = -INFINITY;
    }
    free(scores);
}

static int class_of(const float *scores, size_t cell) {
    size_t class_step = CLASSES_LAST ? 1 : (size_t)MAP_WIDTH * MAP_HEIGHT;
    if (HOLDS_IDS) return fmin(fmax(rint(scores[cell]), 0), CLASS_COUNT - 1);
    if (CLASS_COUNT == 1) return scores[cell] > MAP_THRESHOLD;
    int best = 0;
    scores += CLASSES_LAST ? cell * CLASS_COUNT : cell;
    for (int i = 1; i < CLASS_COUNT; i++) best = scores[i * class_step] > scores[best * class_step] ? i : best;
    return best;
}

static void print_class_map(const Placement *at) {
    float *scores = values(SCORED_OUTPUT);
    size_t cells = (size_t)MAP_WIDTH * MAP_HEIGHT, *pixels = allocate(CLASS_COUNT + 1, sizeof *pixels);
    int *ids = allocate(cells, sizeof *ids);
    for (size_t cell = 0; cell < cells; cell++) ids[cell] = class_of(scores, cell);
    for (size_t cell = 0; !at && cell < cells; cell++) pixels[ids[cell]]++;
    for (int y = 0; at && y < at->height; y++) {
        int row = floor(((y + 0.5) * at->scaled_height / at->height + at->top) * MAP_HEIGHT / HEIGHT);
        for (int x = 0; x < at->width && row >= 0 && row < MAP_HEIGHT; x++) {
            int column = floor(((x + 0.5) * at->scaled_width / at->width + at->left) * MAP_WIDTH / WIDTH);
            if (column >= 0 && column < MAP_WIDTH) pixels[ids[row * MAP_WIDTH + column]]++;
        }
    }
    for (int label = 0; label <= CLASS_COUNT; label++)
        if (pixels[label]) print_label(label), printf(", \"pixels\": %zu}\n", pixels[label]);
    free(scores), free(pixels), free(ids);
}

static void add(Detection each) {
    if (!isfinite(each.box[0] + each.box[1] + each.box[2] + each.box[3] + each.angle)) return;
    if (found_count == found_room && !(found = realloc(found, (found_room = 2 * found_room + 64) * sizeof *found)))
        errx(BAD_INPUT, "out of memory");
    found[found_count++] = each;
}

static void from_centre(float *box) {
    float x = box[0], y = box[1], half_width = box[2] / 2, half_height = box[3] / 2;
    box[0] = x - half_width, box[1] = y - half_height, box[2] = x + half_width, box[3] = y + half_height;
}

/* Each cell's best class, from CLASS_COUNT planes of scores. `least` takes the lowest score. */
typedef struct { float *scores, least; int *labels; } Best;

static Best best_classes(int output, size_t start, size_t cells) {
    Best best = {allocate(cells, sizeof(float)), INFINITY, allocate(cells, sizeof(int))};
    float *plane = allocate(cells, sizeof *plane);
    for (int label = 0; label < CLASS_COUNT; label++) {
        read_result(output, start + label * cells, cells, plane);
        for (size_t cell = 0; cell < cells; cell++) {
            if (!label || plane[cell] > best.scores[cell]) best.scores[cell] = plane[cell], best.labels[cell] = label;
            best.least = MIN(plane[cell], best.least);
        }
    }
    free(plane);
    return best;
}

/* No score is above their sum, so most cells' scores are never read. */
static Best best_by_sums(const Head *head, size_t cells, float min_score) {
    Best best = {values(head->sums), 0, allocate(cells, sizeof(int))};
    for (size_t cell = 0; cell < cells; cell++) {
        int may_pass = best.scores[cell] > min_score - SUM_ROUNDING;
        best.scores[cell] = -INFINITY;
        for (int label = 0; may_pass && label < CLASS_COUNT; label++) {
            float score = value(head->scores, label * cells + cell);
            if (score > best.scores[cell]) best.scores[cell] = score, best.labels[cell] = label;
        }
    }
    return best;
}

/* Most of the zoo's heads end in a sigmoid. Others give logits, which are far below zero. */
static float probability(float raw, float least) { return DECODER == JOINED_HEADS || least < -0.5 ? 1 / (1 + expf(-raw)) : raw; }

/* The one output that joins boxes and scores has a place for each box, and fields at each. */
static size_t place_count(void) { return RESULTS[SCORED_OUTPUT].shape[FIELDS_LAST ? 1 : 2]; }

static size_t field_at(size_t place, int index) {
    const int *shape = RESULTS[SCORED_OUTPUT].shape;
    return FIELDS_LAST ? place * shape[2] + index : (size_t)index * shape[2] + place;
}

static float field(size_t place, int index) { return value(SCORED_OUTPUT, field_at(place, index)); }

/* Exports to TensorFlow give fractions of the input. */
static int holds_fractions(int first, int count) {
    if (DECODER != TABLE || IS_END_TO_END) return 0;
    for (size_t place = place_count(); place--;)
        for (int index = first; index < first + count; index++)
            if (field(place, index) > 2) return 0;
    return 1;
}

static void decode_table(float min_score) {
    size_t places = place_count();
    int is_fraction = holds_fractions(0, 2);
    Best best = FIELDS_LAST ? (Best){0} : best_classes(SCORED_OUTPUT, 4 * places, places);
    for (size_t place = 0; place < places; place++) {
        Detection each = {.score = FIELDS_LAST ? field(place, 4) : best.scores[place], .place = place};
        if (!(each.score > min_score)) continue;
        if (IS_END_TO_END) {
            if (!(field(place, 5) > -0.5)) continue;
            each.label = rint(field(place, 5));
        } else if (FIELDS_LAST) { /* so far the score is YOLOv5's objectness */
            for (int i = 1; i < CLASS_COUNT; i++) each.label = field(place, 5 + i) > field(place, 5 + each.label) ? i : each.label;
            if (!((each.score *= field(place, 5 + each.label)) > min_score)) continue;
        } else {
            each.label = best.labels[place];
        }
        for (int i = 0; i < 4; i++) each.box[i] = field(place, i) * (!is_fraction ? 1 : i % 2 ? HEIGHT : WIDTH);
        if (!HOLDS_CORNERS) from_centre(each.box);
        each.extras = (Extras){SCORED_OUTPUT, field_at(place, FIRST_EXTRA), field_at(0, 1)};
        if (HAS_ANGLE) each.angle = extra(&each, 0);
        add(each);
    }
    free(best.scores), free(best.labels);
}

/* The distance to one side, in cells: the mean of a softmax over bins. */
static float distance(int output, size_t first, size_t cells, int bins) {
    float logits[bins], most = -INFINITY, total = 0, sum = 0;
    for (int bin = 0; bin < bins; bin++) most = fmaxf(most, logits[bin] = value(output, first + bin * cells));
    for (int bin = 0; bin < bins; bin++) {
        float weight = expf(logits[bin] - most);
        total += weight, sum += bin * weight;
    }
    return bins == 1 ? logits[0] : sum / total;
}

/* An oriented box's centre turns about that of its cell. */
static void place_free_box(Detection *each, const Head *head, size_t cell) {
    const int *shape = RESULTS[head->boxes].shape, bins = (DECODER == JOINED_HEADS ? BOX_CHANNELS : shape[1]) / 4;
    size_t cells = (size_t)shape[2] * shape[3];
    float stride[] = {(float)WIDTH / shape[3], (float)HEIGHT / shape[2]}, away[4];
    float centre[] = {cell % shape[3] + 0.5, cell / shape[3] + 0.5};
    for (int side = 0; side < 4; side++) away[side] = distance(head->boxes, side * bins * cells + cell, cells, bins);
    if (HAS_ANGLE) {
        float x = (away[2] - away[0]) / 2, y = (away[3] - away[1]) / 2, angle = each->angle = (extra(each, 0) - 0.25) * M_PI;
        centre[0] += x * cosf(angle) - y * sinf(angle) - x, centre[1] += x * sinf(angle) + y * cosf(angle) - y;
    }
    for (int side = 0; side < 4; side++) each->box[side] = (centre[side % 2] + (side < 2 ? -away[side] : away[side])) * stride[side % 2];
}

/* In joined heads the scores follow the boxes, and one output holds the extras of all scales. */
static void decode_free_head(const Head *head, size_t *place, float min_score) {
    const int *shape = RESULTS[head->boxes].shape, is_joined = DECODER == JOINED_HEADS;
    const Output *extras = &RESULTS[head->extras];
    size_t cells = (size_t)shape[2] * shape[3], start = is_joined ? BOX_CHANNELS * cells : 0;
    Best best = head->sums < 0 ? best_classes(head->scores, start, cells) : best_by_sums(head, cells, min_score);
    for (size_t cell = 0; cell < cells; cell++, ++*place) {
        Detection each = {.score = probability(best.scores[cell], best.least), .label = best.labels[cell], .place = *place};
        if (!(each.score > min_score)) continue;
        each.extras = (Extras){head->extras, is_joined ? *place : cell, is_joined ? (size_t)extras->shape[extras->rank - 1] : cells};
        place_free_box(&each, head, cell);
        if (!IS_END_TO_END) add(each);
        for (each.label = 0; IS_END_TO_END && each.label < CLASS_COUNT; each.label++) /* a row for each class that passes */
            if ((each.score = probability(value(head->scores, each.label * cells + cell), best.least)) > min_score) add(each);
    }
    free(best.scores), free(best.labels);
}

static void decode_anchored_head(const Head *head, size_t *place, float min_score) {
    const int output = head->boxes, *shape = RESULTS[output].shape;
    size_t cells = (size_t)shape[2] * shape[3];
    float stride[] = {(float)WIDTH / shape[3], (float)HEIGHT / shape[2]}, least = INFINITY;
    float *all = values(output);
    for (size_t i = 0; i < RESULTS[output].count; i++) least = MIN(all[i], least);
    for (int anchor = 0; anchor < head->anchor_count; anchor++) {
        for (size_t cell = 0; cell < cells; cell++, ++*place) {
            const float *raw = all + anchor * (5 + CLASS_COUNT) * cells + cell, *classes = raw + 5 * cells;
            Detection each = {.score = probability(raw[4 * cells], least), .place = *place};
            if (!(each.score > min_score)) continue;
            for (int i = 1; i < CLASS_COUNT; i++) each.label = classes[i * cells] > classes[each.label * cells] ? i : each.label;
            if (!((each.score *= probability(classes[each.label * cells], least)) > min_score)) continue;
            for (int axis = 0; axis < 2; axis++) {
                float corner = axis ? cell / shape[3] : cell % shape[3];
                each.box[axis] = (probability(raw[axis * cells], least) * 2 - 0.5 + corner) * stride[axis];
                each.box[axis + 2] = powf(probability(raw[(axis + 2) * cells], least) * 2, 2) * head->anchors[anchor][axis];
            }
            from_centre(each.box);
            each.extras = (Extras){head->extras, anchor * (RESULTS[head->extras].count / head->anchor_count) + cell, cells};
            add(each);
        }
    }
    free(all);
}

static double area(const float *box) { return fmax(box[2] - box[0], 0) * fmax(box[3] - box[1], 0); }

static double box_iou(const Detection *a, const Detection *b) {
    float both[4];
    for (int i = 0; i < 4; i++) both[i] = (i < 2 ? fmaxf : fminf)(a->box[i], b->box[i]);
    double whole = area(a->box) + area(b->box) - area(both);
    return whole > 0 ? area(both) / whole : 0;
}

/* One less the Hellinger distance between Gaussians that have the boxes' moments. */
static double oriented_iou(const Detection *a, const Detection *b) {
    double dx = 0, dy = 0, xx = 0, yy = 0, xy = 0, roots = 1;
    for (int i = 0; i < 2; i++) {
        const float *box = (i ? b : a)->box, angle = (i ? b : a)->angle;
        double along = pow(box[2] - box[0], 2) / 12, across = pow(box[3] - box[1], 2) / 12;
        double mean = (along + across) / 2, excess = (along - across) / 2;
        dx = (box[0] + box[2]) / 2 - dx, dy = (box[1] + box[3]) / 2 - dy;
        xx += (mean + excess * cos(2 * angle)) / 2, yy += (mean - excess * cos(2 * angle)) / 2;
        xy += excess * sin(2 * angle) / 2, roots *= sqrt(along * across);
    }
    double determinant = fmax(xx * yy - xy * xy, 1e-12);
    double apart = fmax((yy * dx * dx - 2 * xy * dx * dy + xx * dy * dy) / determinant, 0);
    return 1 - sqrt(fmax(1 - exp(-apart / 8) * sqrt(roots / determinant), 0));
}

static int best_first(const void *first, const void *second) {
    const Detection *a = first, *b = second;
    if (a->score != b->score) return a->score < b->score ? 1 : -1;
    return a->place != b->place ? (a->place > b->place ? 1 : -1) : a->label - b->label;
}

/* Non-maximum suppression within each class. */
static void suppress(void) {
    size_t kept = 0;
    if (found_count) qsort(found, found_count, sizeof *found, best_first);
    for (size_t i = 0; i < found_count && kept < MAX_DETECTIONS; i++) {
        int is_hidden = 0;
        for (size_t j = 0; j < kept && !IS_END_TO_END && !is_hidden; j++)
            is_hidden = found[j].label == found[i].label && (HAS_ANGLE ? oriented_iou : box_iou)(&found[j], &found[i]) > NMS_IOU;
        if (!is_hidden) found[kept++] = found[i];
    }
    found_count = kept;
}

static void print_point(const Placement *at, const char *before, double x, double y) {
    printf("%s%.7g, %.7g", before, (x - at->left) * at->width / at->scaled_width, (y - at->top) * at->height / at->scaled_height);
}

/* Where the centre of one of the picture's pixels lies in the input, on axis 0 (x) or 1 (y). */
static double in_input(const Placement *at, int axis, int pixel) {
    return axis ? at->top + (pixel + 0.5) * at->scaled_height / at->height : at->left + (pixel + 0.5) * at->scaled_width / at->width;
}

/* A mask is the part of its box where the coefficients times the prototypes exceed zero.
 * Gives `number` to those of its pixels that have none yet, and counts all of them. */
static size_t paint_mask(const Detection *each, const Placement *at, const float *prototypes, uint16_t *numbers, int number) {
    const int *shape = RESULTS[PROTOTYPES].shape, rows = shape[2], columns = shape[3];
    size_t cells = (size_t)rows * columns, pixels = 0;
    float *logits = allocate(cells, sizeof *logits);
    for (int i = 0; i < shape[1]; i++) {
        float coefficient = extra(each, i);
        for (size_t cell = 0; cell < cells; cell++) logits[cell] += coefficient * prototypes[i * cells + cell];
    }
    int left = 0, top = 0;
    while (left < at->width && in_input(at, 0, left) < each->box[0]) left++;
    while (top < at->height && in_input(at, 1, top) < each->box[1]) top++;
    for (int y = top; y < at->height && in_input(at, 1, y) < each->box[3]; y++) {
        double row = fmin(fmax(in_input(at, 1, y) * rows / HEIGHT - 0.5, 0), rows - 1);
        const float *above = logits + (int)row * columns, *below = above + (row < rows - 1) * columns, down = row - (int)row;
        for (int x = left; x < at->width && in_input(at, 0, x) < each->box[2]; x++) {
            double column = fmin(fmax(in_input(at, 0, x) * columns / WIDTH - 0.5, 0), columns - 1);
            int near = column, far = MIN(near + 1, columns - 1);
            float across = column - near, first = above[near] * (1 - down) + below[near] * down, second = above[far] * (1 - down) + below[far] * down;
            if (!(first * (1 - across) + second * across > 0)) continue;
            uint16_t *pixel = numbers + (size_t)y * at->width + x;
            pixels++, *pixel = *pixel ? *pixel : number;
        }
    }
    free(logits);
    return pixels;
}

/* Leaves the line open. */
static void print_detection(const Detection *each, const Placement *at) {
    const float *box = each->box;
    print_label(each->label);
    printf(", \"score\": %.7g", each->score);
    print_point(at, ", \"box\": [", box[0], box[1]), print_point(at, ", ", box[2], box[3]);
    for (int i = 0; HAS_ANGLE && i < 4; i++) {
        double x = (box[2] - box[0]) / (i == 1 || i == 2 ? 2 : -2), y = (box[3] - box[1]) / (i > 1 ? 2 : -2);
        double cosine = cos(each->angle), sine = sin(each->angle);
        print_point(at, i ? ", [" : "], \"corners\": [[", (box[0] + box[2]) / 2 + x * cosine - y * sine, (box[1] + box[3]) / 2 + x * sine + y * cosine);
        printf("]");
    }
    int is_fraction = KEYPOINTS && holds_fractions(0, 2) && holds_fractions(FIRST_EXTRA, KEYPOINTS * KEYPOINT_VALUES);
    for (int i = 0; i < KEYPOINTS; i++) {
        int first = i * KEYPOINT_VALUES;
        double x = extra(each, first), y = extra(each, first + 1);
        print_point(at, i ? ", [" : "], \"keypoints\": [[", is_fraction ? x * WIDTH : x, is_fraction ? y * HEIGHT : y);
        if (KEYPOINT_VALUES == 3) printf(", %.7g", extra(each, first + 2));
        printf("]");
    }
    printf("]");
}

static void print_detections(const Placement *at, float min_score, const char *masks_path) {
    size_t place = 0, kept = found_count = 0;
    if (DECODER == TABLE) decode_table(min_score);
    for (int i = 0; i < HEAD_COUNT; i++)
        (DECODER == ANCHORED_HEADS ? decode_anchored_head : decode_free_head)(&HEADS[i], &place, min_score);
    suppress();
    float *prototypes = HAS_MASKS ? values(PROTOTYPES) : NULL;
    uint16_t *numbers = HAS_MASKS ? allocate((size_t)at->width * at->height, sizeof *numbers) : NULL;
    for (size_t i = 0; i < found_count; i++) {
        Detection each = found[i];
        for (int side = 0; CLIP_BOXES && side < 4; side++) {
            float start = side % 2 ? at->top : at->left, length = side % 2 ? at->scaled_height : at->scaled_width;
            each.box[side] = fminf(fmaxf(each.box[side], start), start + length);
        }
        int alike = 0;
        for (size_t j = 0; j < kept; j++) alike += found[j].label == each.label;
        if (!(area(each.box) > 0 && alike < MAX_PER_CLASS)) continue;
        found[kept++] = each, print_detection(&each, at);
        if (HAS_MASKS) printf(", \"pixels\": %zu", paint_mask(&each, at, prototypes, numbers, kept));
        puts("}");
    }
    png_image image = {.version = PNG_IMAGE_VERSION, .width = at->width, .height = at->height, .format = PNG_FORMAT_LINEAR_Y};
    if (masks_path && !png_image_write_to_file(&image, masks_path, 0, numbers, 0, NULL))
        errx(BAD_INPUT, "%s: %s", masks_path, image.message);
    free(prototypes), free(numbers);
}

/* `at` is NULL if no input was a picture. */
void print_result(const Placement *at, float min_score, const char *masks_path) {
    if (DECODER == OUTPUTS) print_outputs();
    else if (DECODER == CLASSES) print_classes();
    else if (DECODER == CLASS_MAP) print_class_map(at);
    else print_detections(at ? at : &(Placement){WIDTH, HEIGHT, WIDTH, HEIGHT}, min_score, masks_path);
}
