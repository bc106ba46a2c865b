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
    Int count = divide_up(outputs, PANEL) * PANEL * inputs;
    char* data = (char*)memset(aligned_alloc(CACHE_LINE, 8 * count), 0, 8 * count);
    Matrix matrix{data, random_floats(outputs + PANEL), outputs, inputs, storage};
    std::vector<uint16_t> halves(count);
    for (uint16_t& half : halves)
        half = (random_bits() & 0x83ff) | (storage == BFLOAT16 ? 0x3c00 : 0x2000);
    if (matrix.quantized()) {
        std::vector<uint8_t> bytes(2 * count);
        for (uint8_t& byte : bytes) byte = random_bits();
        with_format(storage, [&](auto format) {
            Int factors = storage == Q6_K ? format.BYTES - 2 : 0;
            for (Int i = 0; i < count / format.WIDTH; i++)
                memcpy(&bytes[i * format.BYTES + factors], &halves[2 * i], 2 * format.FACTORS);
        });
        pack(&matrix, bytes.data(), 1);
    } else {
        pack(&matrix, storage == FLOAT32 ? (void*)random_floats(count) : halves.data(), 1);
    }
    return matrix;
}

// A run of tokens, or a binary tree.
static void run(const Stack& stack, float* cache, Recurrence recurrence, Int start, Int tokens,
                bool tree) {
    bool* mask = new bool[tokens * tokens]();
    for (Int token = 0; token < tokens; token++) {
        Int parent = tree ? (token - 1) / 2 : token - 1;
        for (Int seen = 0; seen < token; seen++)
            mask[token * tokens + seen] = mask[parent * tokens + seen];
        mask[token * tokens + token] = true;
    }
    std::vector<float> output(tokens * HIDDEN);
    Pass pass = {};
    pass.recurrences = &recurrence;
    pass.is_prefill = !tree;
    pass.starts = &start;
    pass.mask = mask;
    pass.x = random_floats(tokens * HIDDEN);
    pass.output = output.data();
    int32_t table[SLOTS / PAGE] = {3, 0, 7, 1, 6, 2, 5, 4};
    KVGroup group = {cache, table, SLOTS / PAGE, 2 * KV_HEADS * PAGE * WIDTH};
    pass.groups = &group;
    pass.counts = &tokens;
    pass.rows = 1;
    pass.num_new = pass.scratch = pass.num_outputs = tokens;
    forward(&stack, &pass, 1);
    fwrite(output.data(), sizeof(float), output.size(), stdout);
}

static Mlp random_mlp(Int storage, Activation activation) {
    Matrix gate = random_matrix(INNER, HIDDEN, storage);
    Matrix up = random_matrix(INNER, HIDDEN, storage);
    return {gate, up, random_matrix(HIDDEN, INNER, storage), activation};
}

static Layer random_layer(Mixer mixer, Int input_width, Int storage) {
    Layer layer = {};
    layer.mixer = mixer;
    layer.around_mixer.norm = layer.around_mlp.norm = random_floats(HIDDEN);
    layer.inputs[layer.num_inputs++] = random_matrix(input_width, HIDDEN, storage);
    layer.input_width = input_width;
    layer.out = random_matrix(HIDDEN, HEADS * WIDTH, storage);
    return layer;
}

int main() {
    fputs(instruction_set(), stderr);
    for (Int storage = FLOAT32; storage <= INT4; storage++) {
        // Attention with a dense MLP, and then DeltaNet with experts.
        constexpr Int CHANNELS = (2 * KV_HEADS + HEADS) * WIDTH, RECORD = 512;
        Layer layers[2];
        layers[0] = random_layer(ATTENTION, CHANNELS, storage);
        layers[1] = random_layer(DELTA_NET, CHANNELS + HEADS * (WIDTH + 2), storage);
        const float* norm = random_floats(WIDTH);
        layers[0].attention = {norm, norm, nullptr, HEADS, KV_HEADS, WIDTH};
        layers[0].attention.has_kv = 1;
        layers[0].attention.scale = 0.2;
        layers[1].conv = {random_floats(4 * CHANNELS), nullptr, CHANNELS, 4, 0, 0};
        const float rates[HEADS] = {0.01, 0.1, 1, 10};
        layers[1].delta_net = {rates, norm, norm, KV_HEADS, HEADS, WIDTH, WIDTH, 1024, 256};
        Mlp mlps[] = {random_mlp(storage, SILU), random_mlp(storage, GELU),
                      random_mlp(storage, SILU)};
        Experts experts = {mlps, {random_matrix(3, HIDDEN, FLOAT32)}};
        experts.norm = experts.router_norm = random_floats(HIDDEN);
        experts.num_routers = 1;
        experts.top_k = 2;
        layers[0].mlp = mlps;
        layers[1].experts = &experts;
        Rope rope = {random_floats(WIDTH / 2), WIDTH / 2, 1};
        Stack stack = {layers, &rope, experts.norm, nullptr, nullptr, 2, 1, HIDDEN, RECORD, 1e-5};
        std::vector<float> cache(2 * KV_HEADS * SLOTS * WIDTH), state(8192), records(13 * RECORD);
        Recurrence recurrence = {state.data(), records.data()};
        run(stack, cache.data(), recurrence, 0, 101, false);
        for (Int nodes = 1; nodes <= 13; nodes++)
            run(stack, cache.data(), recurrence, 101, nodes, true);
    }
    for (Int storage = FLOAT32; storage <= Q6_K; storage++) {
        constexpr Int OUTPUTS = 40, INPUTS = 512;
        Matrix matrix = random_matrix(OUTPUTS, INPUTS, storage);
        std::vector<float> floats(2 * INPUTS);
        for (Int tokens = 1; tokens <= 9; tokens++) {
            const float* x = random_floats(tokens * INPUTS);
            linear(&matrix, nullptr, 0, 0, x, tokens, floats.data(), 1);
            fwrite(floats.data(), sizeof(float), tokens * OUTPUTS, stdout);
        }
        Int ids[] = {3, OUTPUTS - 1};
        unpack_rows(&matrix, ids, 2, floats.data(), 1);
        fwrite(floats.data(), sizeof(float), floats.size(), stdout);
    }
}
