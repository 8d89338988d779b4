/* Runs any compiled model for c_caller.py, which talks to it in int64s on stdin and stdout.
 *
 * A request: nanoseconds to keep repeating for; the count of inputs, and each one's rank, shape,
 * count of strings, length and bytes; the count of outputs, and each one's rank and element size.
 * A reply: the status; then the message, or the median nanoseconds and each output's shape and bytes.
 * Strings go as a `string` for each, with only the size set, and then all their bytes. Their
 * element size is 0.
 */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

enum { MAX_FIELDS = 4096, MAX_RUNS = 1 << 20 };

/* The structs of every model are rows of these. */
typedef union {
    void *data;
    int64_t size;
} field;

typedef struct {
    const char *data;
    size_t size;
} string;

static void receive(void *target, int64_t bytes) {
    if (fread(target, 1, bytes, stdin) != (size_t)bytes) exit(2);
}

static int64_t number(void) {
    int64_t value;
    receive(&value, sizeof value);
    return value;
}

static void reply(int64_t value) { fwrite(&value, sizeof value, 1, stdout); }

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int ascending(const void *a, const void *b) {
    return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

static void serve(model_handle *handle, int64_t duration) {
    static field inputs[MAX_FIELDS], outputs[MAX_FIELDS];
    static void *buffers[MAX_FIELDS];
    static int64_t times[MAX_RUNS];
    int64_t input_count = number(), runs = 0;
    field *at = inputs;
    for (int64_t i = 0; i < input_count; i++) {
        field *first = at++;
        for (int64_t rank = number(); rank; rank--) at++->size = number();
        int64_t count = number(), bytes = number();
        receive(first->data = buffers[i] = malloc(bytes), bytes);
        string *strings = first->data;
        const char *text = (const char *)(strings + count);
        for (int64_t j = 0; j < count; text += strings[j++].size) strings[j].data = text;
    }

    model_error error = {{0}};
    int status;
    int64_t end = now() + duration;
    do {
        int64_t start = now();
        status = model_run(handle, (model_inputs *)inputs, (model_outputs *)outputs, &error);
        times[runs++] = now() - start;
    } while (!status && duration && runs < MAX_RUNS && (runs < 2 || now() < end));
    for (int64_t i = 0; i < input_count; i++) free(buffers[i]);
    qsort(times, runs, sizeof *times, ascending);

    reply(status);
    if (status) fwrite(&error, sizeof error, 1, stdout);
    else reply((times[(runs - 1) / 2] + times[runs / 2]) / 2);
    at = outputs;
    for (int64_t count = number(); count; count--) {
        int64_t rank = number(), size = number(), elements = 1;
        if (status) continue;
        void *data = at++->data;
        for (; rank; rank--, at++) {
            reply(at->size);
            elements *= at->size;
        }
        fwrite(data, size ? size : (int64_t)sizeof(string), elements, stdout);
        for (string *x = data; !size && elements--; x++) fwrite(x->data, 1, x->size, stdout);
    }
    fflush(stdout);
}

int main(int argc, char **argv) {
#ifdef _WIN32
    _setmode(0, _O_BINARY), _setmode(1, _O_BINARY);
#endif
    model_handle *handle;
    model_error error = {{0}};
    int status = model_open(argv[1], argc > 2 ? atoi(argv[2]) : 0, &handle, &error);
    reply(status);
    if (status) return fwrite(&error, sizeof error, 1, stdout) != 1;
    fflush(stdout);
    int64_t duration;
    while (fread(&duration, sizeof duration, 1, stdin)) serve(handle, duration);
    model_close(handle);
    return 0;
}
