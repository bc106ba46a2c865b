// Writes the kernel's outputs for fixed inputs in every format, so that builds which Python cannot
// load can be compared with one that it can. The instruction set goes to stderr.

#include <stdio.h>

#include <vector>

#include "../../targets/kernels/cpu/csrc/cpu.cpp"

constexpr Int HIDDEN = 64, INNER = 96, HEADS = 4, KV_HEADS = 2, WIDTH = 24, SLOTS = 128;

static uint32_t random_bits() {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return state >> 32;
}

static float* random_floats(Int count) {
    float* values = new float[count];
    for (Int i = 0; i < count; i++) values[i] = int32_t(random_bits()) * 0x1p-31f;
    return values;
}

static Matrix random_matrix(Int outputs, Int inputs, Int storage) {
    Int count = outputs * inputs;
    char* data = (char*)memset(aligned_alloc(CACHE_LINE, 8 * count), 0, 8 * count);
    Matrix matrix{data, random_floats(outputs + PANEL), outputs, inputs, storage};
    std::vector<uint16_t> halves(count);
    std::vector<int8_t> bytes(count);
    for (Int i = 0; i < count; i++) {
        halves[i] = (random_bits() & 0x83ff) | (storage == BFLOAT16 ? 0x3c00 : 0x2000);
        bytes[i] = int8_t(random_bits()) >> (storage == INT4 ? 4 : 0);
    }
    if (storage == FLOAT32) pack(&matrix, random_floats(count), nullptr, 1);
    else if (matrix.quantized()) pack(&matrix, bytes.data(), halves.data(), 1);
    else pack(&matrix, halves.data(), nullptr, 1);
    return matrix;
}

// A run of tokens, or a binary tree.
static void run(const Stack& stack, float* cache, Int start, Int tokens, bool tree) {
    bool* mask = new bool[tokens * tokens]();
    for (Int token = 0; token < tokens; token++) {
        Int parent = tree ? (token - 1) / 2 : token - 1;
        for (Int seen = 0; seen < token; seen++)
            mask[token * tokens + seen] = mask[parent * tokens + seen];
        mask[token * tokens + token] = true;
    }
    std::vector<float> output(tokens * HIDDEN);
    Pass pass = {};
    pass.cache = cache;
    pass.starts = &start;
    pass.mask = mask;
    pass.x = random_floats(tokens * HIDDEN);
    pass.output = output.data();
    int32_t table[SLOTS / PAGE] = {3, 0, 7, 1, 6, 2, 5, 4};
    pass.tables = table;
    pass.table_width = SLOTS / PAGE;
    pass.counts = &tokens;
    pass.rows = 1;
    pass.num_new = pass.scratch = pass.num_outputs = tokens;
    forward(&stack, &pass, 1);
    fwrite(output.data(), sizeof(float), output.size(), stdout);
}

int main() {
    fputs(instruction_set(), stderr);
    for (Int storage = FLOAT32; storage <= INT4; storage++) {
        Layer layer = {};
        layer.q = random_matrix(HEADS * WIDTH, HIDDEN, storage);
        layer.k = random_matrix(KV_HEADS * WIDTH, HIDDEN, storage);
        layer.v = random_matrix(KV_HEADS * WIDTH, HIDDEN, storage);
        layer.out = random_matrix(HIDDEN, HEADS * WIDTH, storage);
        layer.gate = random_matrix(INNER, HIDDEN, storage);
        layer.up = random_matrix(INNER, HIDDEN, storage);
        layer.down = random_matrix(HIDDEN, INNER, storage);
        layer.attention_norm = layer.mlp_norm = random_floats(HIDDEN);
        layer.q_norm = layer.k_norm = random_floats(WIDTH);
        Stack stack = {&layer,   layer.mlp_norm, random_floats(WIDTH / 2),
                       1,        HIDDEN,         HEADS,
                       KV_HEADS, WIDTH,          1e-5,
                       1};
        std::vector<float> cache(2 * KV_HEADS * SLOTS * WIDTH);
        run(stack, cache.data(), 0, 101, false);
        for (Int nodes = 1; nodes <= 13; nodes++) run(stack, cache.data(), 101, nodes, true);

        Int ids[] = {3, 95};
        std::vector<float> rows(2 * HIDDEN);
        unpack_rows(&layer.gate, ids, 2, rows.data(), 1);
        fwrite(rows.data(), sizeof(float), rows.size(), stdout);
    }
}
