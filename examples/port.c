/* Llama's RoPE in C, as an inference engine would write it, run on the inputs that `ropekit vectors` writes.
 *
 *   ropekit vectors config.json -o vectors.safetensors
 *   cc examples/port.c -o port -lm
 *   ./port vectors.safetensors out.bin 10000        # the last argument is rope_theta
 *   ropekit check config.json --before vectors.safetensors --after out.bin --dtype float32
 */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Rotates x in place. It is (tokens, heads, head_dim), and its pairs are the two halves of a head (NeoX style). */
static void rope(float *x, const int32_t *positions, int tokens, int heads, int head_dim, float base) {
    int pairs = head_dim / 2;
    for (int t = 0; t < tokens; t++) {
        for (int i = 0; i < pairs; i++) {
            float angle = positions[t] * powf(base, -2.0f * i / head_dim);
            float c = cosf(angle), s = sinf(angle);
            for (int h = 0; h < heads; h++) {
                float *a = x + (t * heads + h) * head_dim + i, *b = a + pairs;
                float first = *a * c - *b * s, second = *a * s + *b * c;
                *a = first;
                *b = second;
            }
        }
    }
}

static void require(int condition, const char *message) {
    if (!condition) {
        fprintf(stderr, "port: %s\n", message);
        exit(2);
    }
}

/* A safetensors file is the length of its header in 8 bytes, the header in JSON, and the tensors' little-endian bytes.
 * This finds what follows `key` in the header's entry for one tensor. */
static const char *header_value(const char *header, const char *tensor, const char *key) {
    const char *entry = strstr(header, tensor), *found = entry ? strstr(entry, key) : NULL;
    require(found != NULL, "the input is not a .safetensors file from ropekit vectors");
    return found + strlen(key);
}

static void *read_tensor(FILE *file, const char *header, const char *tensor, size_t bytes) {
    long start = 8 + (long)strlen(header) + atol(header_value(header, tensor, "\"data_offsets\":["));
    void *values = malloc(bytes);
    require(values && fseek(file, start, SEEK_SET) == 0 && fread(values, bytes, 1, file) == 1, "the input is cut short");
    return values;
}

int main(int argc, char **argv) {
    require(argc == 4, "usage: port vectors.safetensors out.bin ROPE_THETA");
    FILE *in = fopen(argv[1], "rb");
    static char header[1 << 16];
    uint64_t length;
    require(in && fread(&length, 8, 1, in) == 1 && length < sizeof header && fread(header, length, 1, in) == 1,
            "the input cannot be read as a .safetensors file");

    int batch, sequence, heads, head_dim;
    const char *shape = header_value(header, "\"x\":", "\"shape\":[");
    require(sscanf(shape, "%d,%d,%d,%d", &batch, &sequence, &heads, &head_dim) == 4, "x must have four axes");
    int tokens = batch * sequence;
    size_t bytes = sizeof(float) * tokens * heads * head_dim;
    float *x = read_tensor(in, header, "\"x\":", bytes);
    int32_t *positions = read_tensor(in, header, "\"positions\":", sizeof(int32_t) * tokens);

    rope(x, positions, tokens, heads, head_dim, strtof(argv[3], NULL));

    FILE *out = fopen(argv[2], "wb");
    require(out && fwrite(x, bytes, 1, out) == 1 && fclose(out) == 0, "the output cannot be written");
    return 0;
}
