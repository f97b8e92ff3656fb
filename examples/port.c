/* Exact RoPE in C, for any model: a reference to copy. It takes the model's RoPE from `ropekit show --json`.
 *
 *   cc examples/port.c -o port -lm
 *   ropekit show config.json --json > rope.json
 *   ropekit vectors config.json -o vectors.safetensors
 *   ./port rope.json vectors.safetensors out.bin
 *   ropekit check config.json --before vectors.safetensors --after out.bin --dtype float32 --exact
 *
 * Where layers differ, a fourth argument chooses among the `kinds` in rope.json, from 0. The frequencies are those of
 * one length, so for dynamic NTK and LongRoPE give `show` and `check` the same --length.
 */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_PAIRS = 1024 };

struct rope {
    int head_dim, pairs, axes;               /* a text model has one axis: the position */
    int first[MAX_PAIRS], second[MAX_PAIRS]; /* the two features of each pair */
    int axis[MAX_PAIRS];                     /* the coordinate that rotates it */
    double frequency[MAX_PAIRS], attention_factor;
};

/* Rotates x (tokens, heads, head_dim) in place, by coordinates (tokens, axes).
 * Frequency and angle are doubles: in float, the angle is off by about 0.005 at position 100,000. */
static void rotate(const struct rope *rope, float *x, const double *coordinates, int tokens, int heads) {
    for (int t = 0; t < tokens; t++) {
        for (int i = 0; i < rope->pairs; i++) {
            double angle = coordinates[t * rope->axes + rope->axis[i]] * rope->frequency[i];
            float c = rope->attention_factor * cos(angle), s = rope->attention_factor * sin(angle);
            for (int h = 0; h < heads; h++) {
                float *head = x + ((size_t)t * heads + h) * rope->head_dim;
                float a = head[rope->first[i]], b = head[rope->second[i]];
                head[rope->first[i]] = a * c - b * s;
                head[rope->second[i]] = a * s + b * c;
            }
        }
    }
}

/* Each pairing pairs the two halves of a block of features. They differ in the size of the blocks. */
static void pair_features(struct rope *rope, const char *pairing, int rotary_start) {
    for (int block = 0, size; block < rope->pairs; block += size) {
        size = strcmp(pairing, "half") == 0 ? rope->pairs : 1; /* "adjacent": every pair is a block */
        if (strcmp(pairing, "half_per_axis") == 0)
            while (block + size < rope->pairs && rope->axis[block + size] == rope->axis[block]) size++;
        for (int i = 0; i < size; i++) {
            rope->first[block + i] = rotary_start + 2 * block + i;
            rope->second[block + i] = rotary_start + 2 * block + size + i;
        }
    }
}

/* The rest only reads and writes this example's files. An engine would use its own JSON parser. */

static void require(int condition, const char *message) {
    if (!condition) {
        fprintf(stderr, "port: %s\n", message);
        exit(2);
    }
}

static char *read_file(const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    require(file && fseek(file, 0, SEEK_END) == 0 && ftell(file) > 8, "an input is missing or empty");
    char *content = calloc((*size = ftell(file)) + 1, 1);
    require(content && fseek(file, 0, SEEK_SET) == 0 && fread(content, *size, 1, file) == 1, "an input cannot be read");
    fclose(file);
    return content;
}

/* What follows the next `key` in JSON. */
static char *after(const char *text, const char *key) {
    char *found = strstr(text, key);
    require(found != NULL, "the inputs are not those that ropekit show --json and ropekit vectors write");
    return found + strlen(key);
}

/* Reads a JSON list of numbers and returns their count, which is 0 for null. */
static int read_list(char *text, double *values) {
    int count = 0;
    for (char *end; count < MAX_PAIRS; text = end) {
        values[count] = strtod(text + strspn(text, " ,[\r\n"), &end);
        if (end == text + strspn(text, " ,[\r\n")) break;
        count++;
    }
    return count;
}

static void read_rope(struct rope *rope, char *json, int kind) {
    double axes[MAX_PAIRS];
    char pairing[16];
    for (int i = 0; i <= kind; i++) json = after(json, "\"kind\":");
    rope->head_dim = atoi(after(json, "\"head_dim\":"));
    rope->pairs = read_list(after(json, "\"frequencies\":"), rope->frequency);
    rope->attention_factor = atof(after(after(json, "\"frequencies\":"), "\"attention_factor\":"));
    for (int i = read_list(after(json, "\"pair_axes\":"), axes); i-- > 0;) rope->axis[i] = (int)axes[i];
    require(sscanf(after(json, "\"pairing\":"), " \"%15[a-z_]", pairing) == 1, "the pairing cannot be read");
    pair_features(rope, pairing, atoi(after(json, "\"rotary_start\":")));
}

/* A safetensors file is the length of its header in 8 bytes, the header in JSON, and the tensors' little-endian bytes. */
static void *tensor(char *file, size_t size, const char *name, size_t bytes) {
    size_t start = 8 + *(uint64_t *)file + atol(after(after(file + 8, name), "\"data_offsets\":["));
    require(start <= size && bytes <= size - start, "the vectors are cut short");
    return file + start;
}

int main(int argc, char **argv) {
    require(argc == 4 || argc == 5, "usage: port rope.json vectors.safetensors out.bin [KIND]");
    static struct rope rope;
    size_t size;
    read_rope(&rope, read_file(argv[1], &size), argc == 5 ? atoi(argv[4]) : 0);

    char *file = read_file(argv[2], &size), *entry = after(file + 8, "\"positions\":");
    double shape[MAX_PAIRS];
    rope.axes = read_list(after(entry, "\"shape\":"), shape) == 3 ? (int)shape[2] : 1;
    int fits = read_list(after(after(file + 8, "\"x\":"), "\"shape\":"), shape) == 4 && shape[3] == rope.head_dim;
    for (int i = 0; i < rope.pairs; i++) fits &= rope.axis[i] < rope.axes;
    require(fits && strstr(file + 8, "bshd"), "the vectors must be this model's, in layout bshd");
    int tokens = (int)(shape[0] * shape[1]), heads = (int)shape[2];
    size_t bytes = sizeof(float) * tokens * heads * rope.head_dim, count = (size_t)tokens * rope.axes;
    float *x = tensor(file, size, "\"x\":", bytes);
    void *given = tensor(file, size, "\"positions\":", 4 * count);
    double *coordinates = malloc(sizeof(double) * count);
    require(coordinates != NULL, "out of memory");
    int are_floats = *after(entry, "\"dtype\":\"") == 'F';
    for (size_t i = 0; i < count; i++) coordinates[i] = are_floats ? ((float *)given)[i] : (double)((int32_t *)given)[i];

    rotate(&rope, x, coordinates, tokens, heads);

    FILE *out = fopen(argv[3], "wb");
    require(out && fwrite(x, bytes, 1, out) == 1 && fclose(out) == 0, "the output cannot be written");
    return 0;
}
