// The CPU kernel's entry points, which bindings.py declares. Those that return a bool give false if
// memory ran out. The headers, from the bottom up: vectors, blocks and threads; formats, tiles,
// matrix, quantized_products, products and attention; model and forward; attention_layer, recurrent
// and mlp; buffers and layers.

#include <stdlib.h>

#include "buffers.h"
#include "layers.h"

// Working memory of the calling thread. It is kept between calls, since fresh pages are slow.
struct Workspace {
    char* start = nullptr;
    Int size = 0;

    ~Workspace() { free(start); }

    char* reserve(Int bytes) {
        if (bytes > size || !start) {
            free(start);
            size = (bytes * 5 / 4 / CACHE_LINE + 1) * CACHE_LINE;
            start = (char*)aligned_alloc(CACHE_LINE, size);
        }
        return start;
    }
};

static thread_local Workspace workspace;

extern "C" {

const char* instruction_set() { return INSTRUCTION_SET; }

void use_runtime(decltype(Runtime::parallel) parallel, int (*thread_number)(),
                 int (*thread_count)()) {
    runtime = {parallel, thread_number, thread_count};
}

void pack(const Matrix* w, const void* weights, Int threads) {
    in_parallel(threads, [&](Worker& worker) {
        worker.share(w->panels(), [&](Int panel) { pack_panel(*w, panel, weights); });
    });
}

// Blocks of floats as their scales, and the bytes that follow each scale in Q8_0 or Q4_0.
void round_blocks(Int storage, const float* weights, Int blocks, float* scales, int8_t* bytes) {
    for (Int i = 0; i < blocks; i++, weights += BLOCK) {
        if (storage == INT8) scales[i] = round_to_int8(weights, bytes + i * BLOCK);
        else scales[i] = round_to_int4(weights, bytes + i * BLOCK / 2);
    }
}

// Rows of GGUF's bytes in float32.
void dequantize(Int storage, const uint8_t* bytes, Int count, Int inputs, float* rows,
                Int threads) {
    in_parallel(count > 1 ? threads : 1, [&](Worker& worker) {
        worker.share(count, [&](Int i) {
            with_format(storage, [&](auto format) {
                const uint8_t* from = bytes + i * (inputs / format.WIDTH) * format.BYTES;
                dequantize_row(format, from, inputs, rows + i * inputs);
            });
        });
    });
}

// Returns false, and reads nothing, if an id is out of range.
bool unpack_rows(const Matrix* w, const Int* ids, Int count, float* rows, Int threads) {
    for (Int i = 0; i < count; i++)
        if (ids[i] < 0 || ids[i] >= w->outputs) return false;
    in_parallel(count > 1 ? threads : 1, [&](Worker& worker) {
        worker.share(count, [&](Int i) { unpack_row(*w, ids[i], rows + i * w->inputs); });
    });
    return true;
}

// y = x W' + bias. With `norm`, each `norm_width` inputs first go through an RMS norm.
bool linear(const Matrix* w, const float* norm, Int norm_width, double epsilon, const float* x,
            Int tokens, float* y, Int threads) {
    Int input_bytes = Activations::bytes(tokens, w->inputs);
    char* memory = workspace.reserve(input_bytes + threads * w->inputs * sizeof(float));
    if (!memory) return false;
    Activations input{memory, tokens, w->inputs, w->quantized()};
    in_parallel(threads, [&](Worker& worker) {
        float* normed = (float*)(memory + input_bytes) + worker.index * w->inputs;
        worker.share(tokens, [&](Int token) {
            const float* row = x + token * w->inputs;
            for (Int i = 0; norm && i < w->inputs; i += norm_width)
                rms_norm(row + i, norm + i, norm_width, epsilon, normed + i);
            input.put_row(token, norm ? normed : row);
        });
        product(worker, w, 1, input, y, OVERWRITE);
    });
    return true;
}

bool forward(const Stack* stack, const Pass* pass, Int threads) {
    Forward work{*stack, *pass};
    Widths widths(*stack, *pass);
    Allocator counter{nullptr};
    allocate(work, widths, counter, threads);
    Allocator allocator{workspace.reserve(counter.used)};
    if (!allocator.start) return false;
    allocate(work, widths, allocator, threads);
    in_parallel(threads, [&](Worker& worker) { Decoder{work, worker}.run(); });
    return true;
}
}
